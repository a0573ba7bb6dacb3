"""The tree through FUSE."""
