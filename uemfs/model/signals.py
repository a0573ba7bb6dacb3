"""Signals as people name them. Bad ones raise ValueError."""

import signal

from uemfs.model.units import parse_duration

DEFAULT_WARNING_S = 60.0


def parse_signal(name: str) -> int:
    """From a name like TERM, sigterm, -TERM or 15."""
    bare = name.upper().removeprefix("-").removeprefix("SIG")
    if bare.isascii() and bare.isdigit() and len(bare) < 3 and 0 < int(bare) <= signal.SIGRTMAX:
        return int(bare)
    if f"SIG{bare}" in signal.Signals.__members__:
        return signal.Signals[f"SIG{bare}"].value
    raise ValueError(f"there is no signal {name[:40]!r}; name one like TERM or USR1")


def parse_warning(text: str) -> tuple[int, float]:
    """The signal, and how long before the time limit it is due, from `USR1@5m` or `USR1`."""
    name, has_time, before = text.partition("@")
    number = parse_signal(name)
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"no program can catch {name}; warn with a signal like USR1")
    if not (before_s := parse_duration(before) if has_time else DEFAULT_WARNING_S):
        raise ValueError("a warning must come before the limit, as in USR1@5m")
    return number, before_s
