"""What is known of a job only while it runs, and the keys under which `info` shows it."""

from typing import NamedTuple

FIGURE_PREFIX = "figure."
JOB_KEYS = ("cpus_used", "share", "threads", "mem_used", "progress", "estimated_end")

# Of a node. They change by themselves, and those for lending say when a job may be added.
LENDING = frozenset({"cpus_idle", "mem_excess"})
NODE_KEYS = LENDING | {"cpus_used", "accepting"}


class Reading(NamedTuple):
    """One member, at its last sample."""

    cpus_used: float
    share: int  # the CPUs that it may run on
    threads: int
    mem_used: int
