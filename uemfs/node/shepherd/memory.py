"""Which process the kernel kills when memory runs out, and telling afterwards that it did."""

import os

from .order import Order
from .system import read_file, read_or_empty, write_file

_SCORE = "/proc/self/oom_score_adj"
_FIRST_VICTIM = b"1000"  # counts as much as all memory, so any such process goes before any other
_VMSTAT = "/proc/vmstat"
_READ_BYTES = 1 << 10
_V1_HITS = ("memory.failcnt", "memory.memsw.failcnt")


def give_up_protection() -> None:
    """Drop a negative score. A job that the kernel may not kill would hang at its limit."""
    if read_file(_SCORE).startswith(b"-"):
        write_file(_SCORE, "0")


class OomScore:
    """A process inherits its score, so a shepherd takes the program's while it starts that."""

    def __init__(self) -> None:
        """Made before the shepherd becomes the job's user, who could not open this."""
        self._file = os.open(_SCORE, os.O_RDWR)
        self._own = os.read(self._file, _READ_BYTES)

    def make_first_victim(self) -> None:
        self._set(_FIRST_VICTIM)

    def restore(self) -> None:
        self._set(self._own)

    def _set(self, score: bytes) -> None:
        try:
            os.write(self._file, score)
        except OSError:  # a security module may forbid it
            return


class MemoryPeak:
    """The peak of a v1 cgroup. That of a v2 cgroup cannot be reset for another reader."""

    def __init__(self, order: Order) -> None:
        """Made before the shepherd becomes the job's user, who could not open this."""
        self._file = -1
        if order.is_plain and order.memory_cgroup and not order.unified:
            self._file = os.open(f"{order.memory_cgroup}/memory.max_usage_in_bytes", os.O_WRONLY)

    def reset(self) -> None:
        if self._file >= 0:
            os.write(self._file, b"0")


class OomKills:
    """Counts out-of-memory kills in one cgroup or, without one, on the whole machine."""

    def __init__(self, order: Order, cgroup: str) -> None:
        self._order = order
        self._is_exact = bool(cgroup)
        try:
            self._file = os.open(_counter(order, cgroup), os.O_RDONLY) if cgroup else -1
        except OSError:
            self._file = -1
        self._text = b"" if cgroup else self._read()  # a cgroup's count starts at 0

    def since_last(self, was_killed: bool) -> str:
        """The reason to give if there were any. `was_killed`: the status is that of SIGKILL."""
        if not (self._is_exact or was_killed):
            return ""
        before, self._text = self._text, self._read()
        if self._text == before or _value(self._text, b"oom_kill") == _value(before, b"oom_kill"):
            return ""
        if self._is_exact:
            return _cause(self._order)
        return "out of memory, probably: it was killed, and the node has run out meanwhile"

    def _read(self) -> bytes:
        try:
            return os.pread(self._file, _READ_BYTES, 0) if self._is_exact else read_file(_VMSTAT)
        except OSError:
            return b""


def kills_beneath(order: Order) -> str:
    """The reason to give if there were any in a task engine's cgroups."""
    for cgroup, _, _ in os.walk(order.memory_cgroup):
        if _value(read_or_empty(_counter(order, cgroup)), b"oom_kill"):
            return _cause(order)
    return ""


def _counter(order: Order, cgroup: str) -> str:
    return f"{cgroup}/{'memory.events' if order.unified else 'memory.oom_control'}"


def _cause(order: Order) -> str:
    for cgroup, size, outer in order.limits:
        if _was_reached(order, cgroup):
            whose = f" of {outer}, in which it ran" if outer else ""
            return f"out of memory: a process was killed at the limit of {size} bytes{whose}"
    why = "though the job was within its limit" if order.limits else "since the job has no mem="
    return f"out of memory: the node ran out, and a process was killed {why}"


def _was_reached(order: Order, cgroup: str) -> bool:
    """v1 counts every time at the limit, also those at which dropping cached files was enough."""
    if not order.unified:
        return any(int(read_or_empty(f"{cgroup}/{name}") or 0) for name in _V1_HITS)
    # Before Linux 5.2 there is only the second file, and it leaves out the cgroups beneath.
    events = read_or_empty(f"{cgroup}/memory.events.local") or read_or_empty(
        f"{cgroup}/memory.events"
    )
    return _value(events, b"oom") > 0


def _value(text: bytes, name: bytes) -> int:
    words = text.split()
    return int(words[words.index(name) + 1]) if name in words else 0
