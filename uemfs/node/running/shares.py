"""The daemon's part in users' shares of the disk: counting the output of ended members.

`shepherd/share.py` has the rule, and the layout of a user's directory.
"""

import os
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import suppress

from uemfs.node.running.files import MemberFiles
from uemfs.node.shepherd.share import set_size
from uemfs.node.shepherd.wire import STREAMS

_ENDED = "ended"
_BLOCK_BYTES = 512  # the unit of st_blocks


class DiskShares:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._made: set[int] = set()
        self._totals: Counter[int] = Counter()  # by uid
        self._members: dict[str, tuple[int, int]] = {}  # the uid and bytes of those with output

    def recount(self, members: Iterable[tuple[str, MemberFiles]], running: Container[str]) -> None:
        """Blocks. `running` has the socket names of those whose shepherds may still count."""
        for key, files in members:
            if files.socket_name not in running:
                self._set(key, _measure(files))
        with suppress(OSError):
            for uid in map(int, filter(str.isdigit, os.listdir(self._directory))):
                self._publish(uid)
                for name in os.listdir(f"{self._directory}/{uid}"):
                    if name != _ENDED and name.partition(".")[0] not in running:
                        os.unlink(f"{self._directory}/{uid}/{name}")

    def directory_of(self, uid: int) -> str:
        """The user reaches it only through the descriptor that a shepherd opens."""
        path = f"{self._directory}/{uid}"
        if uid not in self._made:
            os.makedirs(path, 0o700, exist_ok=True)
            if uid != os.geteuid():
                os.chown(path, uid, -1)
            self._made.add(uid)
            self._publish(uid)
        return path

    def count(self, key: str, files: MemberFiles) -> None:
        """A member has ended, or has less output since."""
        if found := _measure(files):
            self._set(key, found)
            self._publish(found[0])
            with suppress(OSError):
                directory, own = f"{self._directory}/{found[0]}", files.socket_name
                for name in os.listdir(directory):
                    if name.startswith(own):
                        os.unlink(f"{directory}/{name}")

    def size_of(self, key: str) -> int:
        """The bytes that an ended member's output takes."""
        return self._members.get(key, (0, 0))[1]

    def forget(self, key: str) -> None:
        if known := self._members.get(key):
            self._set(key, None)
            self._publish(known[0])

    def _set(self, key: str, found: tuple[int, int] | None) -> None:
        if known := self._members.pop(key, None):
            self._totals[known[0]] -= known[1]
        if found:
            self._members[key] = found
            self._totals[found[0]] += found[1]

    def _publish(self, uid: int) -> None:
        with suppress(OSError):  # the next change corrects it
            set_size(f"{self._directory}/{uid}/{_ENDED}", self._totals[uid])


def _measure(files: MemberFiles) -> tuple[int, int] | None:
    """The owner of a member's spools and the room that they take, unless they are empty."""
    uid, size = None, 0
    for stream in range(len(STREAMS)):
        with suppress(OSError):
            if (status := os.stat(files.spool(stream))).st_size:
                uid, size = status.st_uid, size + status.st_blocks * _BLOCK_BYTES
    return None if uid is None else (uid, size)
