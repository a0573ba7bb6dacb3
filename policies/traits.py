"""How an application behaves, as measured in its runs or as an admin states it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import log10

from uemfs.config import values

QUIET_SYSCALLS_PER_S = 100  # and 100 times as many are as heavy as can be
QUIET_SWITCHES_PER_S = 10
HEAVY_KERNEL_SHARE = 0.2
BUSY_PARALLELISM = 0.5

# How a configuration's values for the fields of Traits are read.
MEASURES: dict[str, Callable[[object], float]] = {
    **dict.fromkeys(
        ("parallelism", "syscall_rate", "switch_rate"), partial(values.number, least=0, most=1e9)
    ),
    "kernel_share": partial(values.number, least=0, most=1),
}
READERS = MEASURES | dict.fromkeys(("noisy", "sensitive"), values.flag)


@dataclass(frozen=True)
class Traits:
    """The measures mean what they mean in a job's `info`."""

    parallelism: float = 1
    syscall_rate: float = 0
    switch_rate: float = 0
    kernel_share: float = 0
    noisy: bool | None = None  # None: as the measures suggest, like the next
    sensitive: bool | None = None

    @property
    def syscalls(self) -> float:
        """From 0 to 1, like the next two."""
        return _two_decades(self.syscall_rate / QUIET_SYSCALLS_PER_S)

    @property
    def switches(self) -> float:
        return _two_decades(self.switch_rate / QUIET_SWITCHES_PER_S)

    @property
    def kernel(self) -> float:
        """The kernel's share of very little CPU time is very little."""
        return min(self.kernel_share * min(self.parallelism, 1) / HEAVY_KERNEL_SHARE, 1)

    @property
    def is_noisy(self) -> bool:
        if self.noisy is not None:
            return self.noisy
        return not self.sensitive and self.syscalls + self.switches + self.kernel >= 1.5

    @property
    def is_sensitive(self) -> bool:
        """One that computes without pause loses whatever is taken from it."""
        if self.sensitive is not None:
            return self.sensitive
        return not self.is_noisy and self.parallelism >= BUSY_PARALLELISM

    def clashes_with(self, other: "Traits") -> bool:
        return (self.is_sensitive and other.is_noisy) or (self.is_noisy and other.is_sensitive)


def _two_decades(ratio: float) -> float:
    return min(log10(max(ratio, 1)) / 2, 1)
