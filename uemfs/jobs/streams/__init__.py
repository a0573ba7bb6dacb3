"""A job's standard input, and the order in which its members' output is merged."""
