"""The caller's side: the export server, and the directory or staged files that it serves."""
