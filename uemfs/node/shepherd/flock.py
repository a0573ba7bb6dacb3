"""All the processes of one member: confining, finding and signalling them."""

import os

from .order import Order
from .system import read_file, signal, write_file

_MAKE_ATTEMPTS = 3  # a shared parent may be removed just as its next member arrives
_SIGNAL_ROUNDS = 8  # against processes that fork while they are being stopped


def make_cgroups(order: Order) -> list[int]:
    """Return descriptors of the entrances, which still admit once privileges are dropped."""
    for attempts_left in reversed(range(_MAKE_ATTEMPTS)):
        try:
            for directory, settings in order.cgroups:
                if not os.access(directory, os.F_OK):
                    os.makedirs(directory, 0o755, exist_ok=True)
                for name, value, required in settings:
                    if required or os.access(f"{directory}/{name}", os.F_OK):
                        write_file(f"{directory}/{name}", value)
            break
        except OSError:
            if not attempts_left:
                raise
    return [os.open(path, os.O_WRONLY) for path in order.entrances]


def oom_kills(order: Order) -> int:
    try:
        words = read_file(order.oom_counter).split() if order.oom_counter else []
    except OSError:
        return 0
    return int(words[words.index(b"oom_kill") + 1]) if b"oom_kill" in words else 0


def in_cgroup(directory: str) -> set[int]:
    """The processes in a cgroup and beneath it."""
    found: set[int] = set()
    for below, _, _ in os.walk(directory):
        try:
            found.update(map(int, read_file(f"{below}/cgroup.procs").split()))
        except OSError:
            continue
    return found - {0, os.getpid()}  # 0 stands for those in other pid namespaces


def living() -> dict[int, int]:
    """Each process on the machine that has not ended, with its parent."""
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            fields = read_file(f"/proc/{name}/stat").rpartition(b")")[2].split()
        except OSError:
            continue
        # A process whose first thread has exited shows as a zombie while the others run.
        if fields and (fields[0] != b"Z" or fields[17] != b"1"):
            parents[int(name)] = int(fields[1])
    return parents


def descendants() -> set[int]:
    """A shepherd is a subreaper, so whatever its member started stays beneath it."""
    children: dict[int, list[int]] = {}
    for pid, parent in living().items():
        children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return set(found)


def signal_all(order: Order, number: int) -> bool:
    """Signal each process once. Return False if there are some, and none may be signalled."""
    seen: set[int] = set()
    refused = 0
    for _ in range(_SIGNAL_ROUNDS if number in (signal.SIGSTOP, signal.SIGKILL) else 1):
        found = in_cgroup(os.path.dirname(order.entrances[0])) if order.entrances else set()
        fresh = (found or descendants()) - seen
        if not fresh:
            break
        seen |= fresh
        for pid in sorted(fresh):
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                continue
            except PermissionError:
                refused += 1
    return not seen or refused < len(seen)
