"""The operating system of a node: detecting it, measuring it, launching on it and retuning it."""
