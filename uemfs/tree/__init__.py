"""The files that every server serves."""
