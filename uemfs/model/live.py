"""What is known of a job only while it runs, and the keys under which `info` shows it."""

from collections.abc import Iterable
from typing import NamedTuple

from uemfs.model.units import format_number

FIGURE_PREFIX = "figure."
JOB_KEYS = ("cpus_used", "share", "threads", "mem_used", "progress", "estimated_end")

# Of a node. They are measured, and those in ROOM say whether it can take another job.
OVER = {"cpus": "cpus_over", "maxjobs": "maxjobs_over"}  # how far a counter is overbooked
ROOM = frozenset({"cpus_idle", "mem_excess", *OVER.values()})
NODE_KEYS = ROOM | {"cpus_used", "accepting"}


class MemberReading(NamedTuple):
    """One member, at its last sample."""

    cpus_used: float
    share: int  # the CPUs that it may run on
    threads: int
    mem_used: int


def summed(readings: Iterable[MemberReading]) -> dict[str, str]:
    """As `info` shows them; nothing if there are none."""
    columns = zip(MemberReading._fields, zip(*readings, strict=True), strict=False)
    return {key: format_number(sum(column)) for key, column in columns}
