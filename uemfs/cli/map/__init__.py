"""`uem map`, and its parts."""
