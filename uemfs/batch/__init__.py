"""Batch scripts. The home keeps a copy, the first node runs it, and the others are only held."""
