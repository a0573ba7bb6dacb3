"""The sampler's results. Times are on the monotonic clock, and CPUs are the machine's own ids."""

from typing import NamedTuple

from uemfs.node.grants.grant import Grant


class ThreadSample(NamedTuple):
    pid: int
    tid: int
    name: str
    cpu: int  # where it last ran
    used_s: float  # CPU time within the sample's span
    waited_s: float  # ready to run, with no CPU to run on


class Sample(NamedTuple):
    """One member, from its last sample or its start until `at`."""

    grant: Grant
    rank: int
    at: float
    span_s: float
    used_s: float  # also by processes that came and went unseen, so no less than by `threads`
    total_s: float  # since its start
    mem: int  # resident bytes
    cpus: tuple[int, ...]  # assigned to it
    threads: list[ThreadSample]


class Assignment(NamedTuple):
    """From `at` on, a running member has other CPUs."""

    grant: Grant
    rank: int
    at: float
    cpus: tuple[int, ...]
