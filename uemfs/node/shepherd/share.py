"""A user's share of the disk that holds the spools.

The room for a user's output is what is free and what that output takes now. They may fill three
quarters of it, so some is always left for the next user. The member that is writing counts one
and a half times, so it gets half of the room, and stops before its user's smaller members do.

Each user has a directory of empty files whose sizes add up to their output. The daemon sets one
for all ended members, and each shepherd sets its own. So no lock is needed, and no daemon.
The output of running tasks lies there too, and is counted by their workers' files.
"""

import os

from .order import Order

_SHARE = 3 / 4
_OWN_WEIGHT = 1 / 2  # on top of counting once among its user's
_LEAST_SHARE_BYTES = 1 << 18
# Between two looks at the disk, a writer takes so small a part of its room that many can at once.
_STEPS = 1024
_LEAST_STEP_BYTES, _MOST_STEP_BYTES = 1 << 16, 1 << 24
_TASK = ".task."


def task_file(share_name: str, task: int, stream: int) -> str:
    return f"{share_name}{_TASK}{task}.{stream}"


def set_size(name: str, size: int, directory: int | None = None) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
    descriptor = os.open(name, flags, 0o600, dir_fd=directory)
    try:
        os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)


class DiskShare:
    """One writer's use of the share. A writer is a shepherd, or the worker of one task slot."""

    def __init__(self, order: Order, directory: int, slot: int | None = None) -> None:
        self.held = 0  # bytes, by this process
        self._order = order
        self._directory = directory
        self._name = order.share_name if slot is None else f"{order.share_name}.{slot}"
        self._copies = 0 if slot is None else 1  # what a worker holds has yet to go to the spool
        self._step = 0  # bytes that may be written before the disk is looked at again
        self._published = 0

    def room(self) -> int:
        """How many bytes may be written before asking again; 0 if the share is used up."""
        if self._step <= 0:
            self._publish()
            room = self._measure()
            self._step = min(room, max(room // _STEPS, _LEAST_STEP_BYTES), _MOST_STEP_BYTES)
        return max(self._step, 0)

    def add(self, count: int) -> None:
        """Bytes that were written, or below zero freed."""
        self.held += count
        if count > 0:
            self._step -= count
        elif count and self._published > self.held:
            self._publish()

    def task_file(self, task: bytes, stream: int) -> str:
        return task_file(self._order.share_name, int(task), stream)

    def spooled(self) -> int:
        """How much the member's shepherd has published that it holds."""
        return self._sizes().get(self._order.share_name, 0)

    def refusal(self) -> str:
        if self._free() <= 0:
            return "the node's disk is full"
        return (
            f"its user's output has filled their share of the node's disk, with"
            f" {sum(self._sizes().values())} bytes; release ended jobs, or write output to a file"
        )

    def _publish(self) -> None:
        if self.held != self._published:
            set_size(self._name, self.held, self._directory)
            self._published = self.held

    def _measure(self) -> int:
        sizes = self._sizes()
        used = sum(sizes.values())
        own = sum(size for name, size in sizes.items() if name.startswith(self._order.share_name))
        if (whole := self._free() + used) <= 0:  # full without this user: there is nothing to share
            return _LEAST_STEP_BYTES
        left = max(whole * _SHARE, _LEAST_SHARE_BYTES) - used - own * _OWN_WEIGHT
        return int((left - self.held * self._copies) / (1 + _OWN_WEIGHT + self._copies))

    def _free(self) -> int:
        disk = os.fstatvfs(self._directory)
        free = disk.f_bavail * disk.f_frsize if disk.f_blocks else 1 << 62
        return free - self._order.reserve

    def _sizes(self) -> dict[str, int]:
        sizes = {}
        # Opened anew, since the workers of an engine would otherwise share one position in it.
        directory = os.open(".", os.O_RDONLY, dir_fd=self._directory)
        try:
            for name in (it for it in os.listdir(directory) if _TASK not in it):
                try:
                    sizes[name] = os.stat(name, dir_fd=directory).st_size
                except FileNotFoundError:
                    continue
        finally:
            os.close(directory)
        return sizes
