"""A pseudo-terminal for each member of a job that has `pty`."""
