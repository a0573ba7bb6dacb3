"""Splices: pipes from one job to another, whose data goes straight from node to node."""
