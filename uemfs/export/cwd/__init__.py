"""`proc/ID/RANK/cwd/`, which is `export` in reverse: a member's directory, served to its owner."""
