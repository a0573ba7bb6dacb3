"""Records that end with NUL, as from `find -print0`."""

END = b"\0"
