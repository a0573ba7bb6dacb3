"""Records that end with a newline."""

END = b"\n"
