"""The most memory that a member has needed at one time."""

import os
from collections.abc import Iterable
from contextlib import suppress

from uemfs.node.shepherd.system import read_or_empty

MEASURED_CPU_S = 0.02  # in less a member touches little memory, and its largest process will do
REUSABLE_BYTES = 4 << 20  # carried over; less than any program's `max_rss`, so it is never a peak

_NUMBER_BYTES = 32

# By the version of cgroups: the file of the peak, and the keys in `memory.stat` of what the kernel
# would have given up under a limit.
_VERSIONS = (
    ("memory.peak", (b"active_file", b"inactive_file", b"slab_reclaimable")),
    ("memory.max_usage_in_bytes", (b"total_active_file", b"total_inactive_file")),
)


class CarriedOver:
    """Where the peak of a next member in a memory cgroup would begin.

    Under v2 a peak never falls. Under v1 the shepherd resets it to what is still charged.
    """

    def __init__(self, cgroup: str, unified: bool) -> None:
        name, self._file = "memory.peak" if unified else "memory.usage_in_bytes", -1
        if cgroup:
            with suppress(FileNotFoundError):  # before Linux 5.19, v2 has no peak to inherit
                self._file = os.open(f"{cgroup}/{name}", os.O_RDONLY)

    def is_negligible(self) -> bool:
        return self._file < 0 or int(os.pread(self._file, _NUMBER_BYTES, 0)) <= REUSABLE_BYTES

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)


def read_peak(cgroups: Iterable[str], sampled: int) -> int:
    """What an ended member needed. Blocks.

    `sampled` is the highest sum of resident sizes that was seen.
    The kernel's peak misses nothing, but includes cached files, so those that are left are taken
    off. That is too much if they came after the peak, which the samples then make up for. Samples
    count shared pages for each process, so they are believed only up to the kernel's peak.
    """
    for cgroup in cgroups:
        for name, cached in _VERSIONS:
            if peak := int(read_or_empty(f"{cgroup}/{name}") or 0):
                words = read_or_empty(f"{cgroup}/memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                uncached = peak - sum(int(stat.get(key, 0)) for key in cached)
                return max(uncached, min(sampled, peak))
    return sampled
