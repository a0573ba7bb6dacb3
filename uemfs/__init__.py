"""A compute cluster as a file tree."""
