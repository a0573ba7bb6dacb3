"""A node that a provider has supplied: how it starts and leaves, and where its output goes."""
