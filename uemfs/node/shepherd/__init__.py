"""The shepherd: the process that supervises one member, and outlives the daemon.

Shepherds are forked from a small process, the zygote. Every module that it loads makes each
fork slower, so this package imports nothing from the rest of uemfs, and from the standard
library almost only modules that are written in C. The same holds for each feature's
`shepherd.py`, which `extension.py` loads on demand.
"""
