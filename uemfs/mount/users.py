"""The users whom the mount acts for. Each has a session and a memory of their own."""

import errno
import os
import pwd
import stat
import threading
import time

from uemfs.client.session import Session
from uemfs.model.names import is_job_id

PATIENCE_S = 5

_REMEMBERED_PATHS = 4096
_REPEAT_S = 0.1


class User:
    """What a file is never changes, so that is remembered. Whether it exists is not."""

    def __init__(self, address: str, name: str) -> None:
        self.session = Session(address, name, PATIENCE_S)
        self._found: dict[str, tuple[int, int]] = {}  # mode and size
        self._unanswered: dict[tuple[int, str], float] = {}

    def look_up(self, path: str, pid: int) -> tuple[int, int]:
        """The mode and size of what is at `path` now."""
        if _is_permanent(path):
            return self.describe(path)
        # When a name that it knows fails, the kernel asks again at once. One wait is enough.
        if time.monotonic() < self._unanswered.pop((pid, path), 0):
            raise OSError(errno.EHOSTDOWN, "its server has only just failed to answer")
        try:
            return self._stat(path)
        except OSError as error:
            if error.errno == errno.EHOSTDOWN:
                _make_room(self._unanswered)
                self._unanswered[pid, path] = time.monotonic() + _REPEAT_S
            raise

    def describe(self, path: str) -> tuple[int, int]:
        """The mode and size of what a lookup has already found."""
        found = self._found.get(path)
        if found is None or (stat.S_ISREG(found[0]) and _grows(path)):
            return self._stat(path)
        return found

    def last_size(self, path: str) -> int:
        """What the kernel was last told."""
        return self._found.get(path, (0, 0))[1]

    def _stat(self, path: str) -> tuple[int, int]:
        mode, size = self.session.stat(path)
        _make_room(self._found)
        self._found[path] = mode, size
        return mode, size


class Users:
    def __init__(self, address: str) -> None:
        """Connects as the mount's own user, and raises OSError if it cannot."""
        self._address = address
        self._known = {os.geteuid(): User(address, "")}
        self._arriving = threading.Lock()

    def get(self, uid: int) -> User:
        if uid not in self._known:
            newcomer = self._connect(_name(uid))
            with self._arriving:
                if self._known.setdefault(uid, newcomer) is not newcomer:
                    newcomer.session.close()
        return self._known[uid]

    def close(self) -> None:
        for user in self._known.copy().values():
            user.session.close()

    def _connect(self, name: str) -> User:
        try:
            return User(self._address, name)
        except OSError as error:
            if isinstance(error, ConnectionError | FileNotFoundError):
                raise OSError(errno.EHOSTDOWN, error.strerror) from None
            raise


def _name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        raise OSError(errno.EACCES, f"user {uid} has no name on this machine") from None


def _is_permanent(path: str) -> bool:
    """Of the names in the root, only jobs come and go."""
    return "/" not in path and not is_job_id(path)


def _grows(path: str) -> bool:
    directory, _, name = path.lower().rpartition("/")
    return name == "stdin" or directory.endswith("/log")


def _make_room(memory: dict[str, tuple[int, int]] | dict[tuple[int, str], float]) -> None:
    if len(memory) >= _REMEMBERED_PATHS:
        memory.clear()
