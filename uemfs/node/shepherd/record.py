"""A member's record on disk.

It is written at its full size before the member starts, and then changed only in place, so
that a full disk cannot keep the exit from being recorded. In order, it holds the header,
a checksum, how much of each stream was dropped, whether a shepherd has begun, the exit, and
the paths of its cgroups.
"""

import os
from struct import Struct

from .meter import UNMEASURED

VERSION = 2
TAKES_LIMITS = 2  # from this version on, its shepherd knows the message LIMITS
MAGIC = b"uemfs member"
STATES = ("", "done", "failed", "killed", "timeout", "lost")  # "": it has not ended
MAX_REASON_BYTES = 1024

HEADER = Struct("<12sHQ?dd")  # magic, version, mark, transient, deadline, kill grace
CHECKSUM = Struct("<I")  # of the header and the cgroups, which say what to kill
DROPPED = Struct("<2Q")
_EXIT = Struct(f"<BH{MAX_REASON_BYTES}sHdQQQ3d2Q?")
DROPPED_AT = HEADER.size + CHECKSUM.size
BEGUN_AT = DROPPED_AT + DROPPED.size
EXIT_AT = BEGUN_AT + 1
CGROUPS_AT = EXIT_AT + _EXIT.size


class ExitRecord:
    """How a member ended. The daemon turns it into an `Outcome`, which a shepherd cannot import."""

    cpu_seconds = 0.0
    max_rss = stdout_size = stderr_size = 0
    usage = UNMEASURED
    has_survivors = False  # processes are left for the daemon to kill

    def __init__(self, state: str, status: int, reason: str = "", errno: int = 0) -> None:
        self.state, self.status, self.reason, self.errno = state, status, reason, errno

    def pack(self) -> bytes:
        text = self.reason.encode(errors="backslashreplace")
        if len(text) > MAX_REASON_BYTES:  # a long path: the cause comes after it
            half = MAX_REASON_BYTES // 2 - 2
            text = text[:half] + b"..." + text[-half:]
        head = STATES.index(self.state), self.status, text, self.errno
        figures = self.cpu_seconds, self.max_rss, self.stdout_size, self.stderr_size
        return _EXIT.pack(*head, *figures, *self.usage, self.has_survivors)

    @staticmethod
    def unpack(packed: bytes) -> "ExitRecord":
        fields = _EXIT.unpack(packed)
        state, status, text, errno = fields[:4]
        it = ExitRecord(STATES[state], status, text.rstrip(b"\0").decode(errors="ignore"), errno)
        it.cpu_seconds, it.max_rss, it.stdout_size, it.stderr_size = fields[4:8]
        it.usage, it.has_survivors = fields[8:-1], fields[-1]
        return it

    @staticmethod
    def write(descriptor: int, packed: bytes) -> None:
        os.pwrite(descriptor, packed, EXIT_AT)
