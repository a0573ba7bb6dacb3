"""Configuration, and the wiring of the parts into a node or a registry."""
