"""Changing the nodes of a job that has some: `set num=`, `num=A..B`, `migrate`, `drain --move`."""
