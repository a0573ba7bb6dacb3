"""The most memory that a member has needed at one time."""

from collections.abc import Iterable

from uemfs.node.shepherd.system import read_or_empty

MEASURED_CPU_S = 0.02  # in less a member touches little memory, and its largest process will do
REUSABLE_BYTES = 32 << 20  # a cgroup's peak never falls, so the next member there would inherit it

# By the version of cgroups: the file of the peak, and the keys in `memory.stat` of what the kernel
# would have given up under a limit.
_VERSIONS = (
    ("memory.peak", (b"active_file", b"inactive_file", b"slab_reclaimable")),
    ("memory.max_usage_in_bytes", (b"total_active_file", b"total_inactive_file")),
)


def read_peaks(cgroups: Iterable[str], sampled: int) -> tuple[int, int]:
    """What an ended member needed, and the kernel's peak. Blocks.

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
                return max(uncached, min(sampled, peak)), peak
    return sampled, 0
