"""What is measured of a job's run, and the figures that `info` and `history` make of it."""

from collections.abc import Collection
from typing import NamedTuple


class Usage(NamedTuple):
    run_s: float = 0.0  # 0: nothing was measured
    user_s: float = 0.0
    kernel_s: float = 0.0
    syscalls: int = 0  # those that read or write, which are all that Linux counts for free
    switches: int = 0


UNMEASURED = Usage()
FIGURES = ("parallelism", "syscall_rate", "context_switches", "switch_rate", "kernel_share")


def together(members: Collection[Usage]) -> Usage:
    """Of members that ran side by side."""
    if not members:
        return UNMEASURED
    runs, user, kernel, syscalls, switches = zip(*members, strict=True)
    return Usage(max(runs), sum(user), sum(kernel), sum(syscalls), sum(switches))


def figures(usage: Usage, nodes: int) -> dict[str, float]:
    """Rates are per second of one busy CPU, so that they do not grow with the job's size."""
    if not usage.run_s:
        return {}
    cpu_s = usage.user_s + usage.kernel_s
    span_s = max(cpu_s, usage.run_s * nodes)
    return {
        "parallelism": round(cpu_s / usage.run_s / nodes, 3),
        "syscall_rate": round(usage.syscalls / span_s, 1),
        "context_switches": usage.switches,
        "switch_rate": round(usage.switches / span_s, 1),
        "kernel_share": round(usage.kernel_s / cpu_s, 3) if cpu_s else 0.0,
    }
