"""What a node's daemon does for `export` and `stage` before the shepherd takes over."""
