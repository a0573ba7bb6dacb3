"""A job's soft resource limits, as the variable `UEM_ULIMIT` gives them: `stack=64M,core=0`."""

from collections.abc import Mapping
from functools import lru_cache

from uemfs.model.units import quantity

VARIABLE = "UEM_ULIMIT"
UNLIMITED = 1 << 64
# Those of prlimit(1), but for `locks`, which marks a member's processes.
NAMES = (
    *("as", "core", "cpu", "data", "fsize", "memlock", "msgqueue", "nice", "nofile", "nproc"),
    *("rss", "rtprio", "rttime", "sigpending", "stack"),
)


@lru_cache(maxsize=256)
def parse(text: str) -> Mapping[str, int]:
    """Of two values for one name, the later holds. Raises ValueError."""
    limits = {}
    for word in text.lower().replace(",", " ").split():
        name, _, given = word.partition("=")
        if name not in NAMES:
            choices = ", ".join(NAMES)
            raise ValueError(f"{VARIABLE} has no limit {name[:40]!r}; choose from {choices}")
        value = UNLIMITED if given == "unlimited" else quantity(given)
        if value is None or value < 0 or value != int(value):
            raise ValueError(
                f"{VARIABLE} cannot have {word[:40]!r}; write it like stack=64M, cpu=3600"
                " or core=unlimited"
            )
        limits[name] = int(value) if value < 1 << 63 else UNLIMITED
    return limits
