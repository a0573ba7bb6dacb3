"""A daemon's state directory."""
