"""A cluster of real daemons on this machine: what `uem up` starts and `uem down` stops."""
