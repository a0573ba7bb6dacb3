"""The zygote, and the shepherds that it forks: one for each member, outliving the daemon.

Every module loaded here makes each fork dearer, so this package imports nothing from the rest
of uemfs, and of the standard library little but what is written in C. The same holds for each
feature's `shepherd.py`, which `extension.py` loads on demand.
"""
