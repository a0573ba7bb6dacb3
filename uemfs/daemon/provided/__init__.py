"""A node that a provider has supplied: its arrival, its stay, and the output that it leaves."""
