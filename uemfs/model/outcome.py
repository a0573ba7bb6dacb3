"""How a process ended."""

from typing import Literal

import msgspec

from uemfs.model.usage import UNMEASURED, Usage

Ending = Literal["done", "failed", "killed", "timeout", "lost"]

TIMED_OUT = 124
NOT_RUNNABLE = 126
NOT_FOUND = 127
SIGNALLED = 128  # plus the signal's number
LOST = 255


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True):
    state: Ending
    exit: int
    reason: str = ""  # a sentence, unless the program simply exited
    errno: int = 0  # why the program could not start, if it did not
    cpu_seconds: float = 0.0
    max_rss: int = 0
    stdout_size: int = 0
    stderr_size: int = 0
    usage: Usage = UNMEASURED
    ends_line: tuple[str, ...] = ()  # the streams whose last byte is known to be a newline

    def size_of(self, stream: str) -> int:
        return self.stdout_size if stream == "stdout" else self.stderr_size
