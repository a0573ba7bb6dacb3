"""A clock that cannot be set, and that goes on while the host sleeps."""

import time

_CLOCK_BOOTTIME = 7  # from linux/time.h; conda-forge's Pythons lack the name


def since_boot_s() -> float:
    return time.clock_gettime(_CLOCK_BOOTTIME)
