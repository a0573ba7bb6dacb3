"""Providers supply nodes for jobs that wait. `interface` is what a plug-in needs."""
