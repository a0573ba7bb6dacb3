"""What a node does for `export` and `stage` before the shepherd takes over."""
