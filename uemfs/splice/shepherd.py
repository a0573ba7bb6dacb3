"""A member's splices. The daemon moves their data; the shepherd holds its ends open too.

So a daemon that dies gives the program neither an end of file nor SIGPIPE.
"""

import os
import resource

from uemfs.node.shepherd import wire
from uemfs.node.shepherd.extension import Extension

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SPARE_DESCRIPTORS = 64


class HeldPipes(Extension):
    def open(self, theirs: dict[int, int]) -> None:
        splices, credentials = self.order.splices, self.order.credentials
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        needed = max(splices) + 3 * len(splices) + _SPARE_DESCRIPTORS
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, needed), hard), hard))
        self._held: dict[int, int] = {}
        for number, (path, is_input) in splices.items():
            reading, writing = os.open(path, os.O_RDONLY), os.open(path, os.O_WRONLY)
            if credentials:  # so that the program can open it again as /dev/fd/N
                os.fchown(reading, *credentials[:2])
            ends = (reading, writing) if is_input else (writing, reading)
            theirs[number], self._held[number] = ends

    def on_turn(self, ready: dict[int, int]) -> None:
        if self._held and not self.link.connection:
            self.fail(None, "its splices broke, since its node's daemon stopped")

    def handle(self, kind: int | str, *words: "Any") -> None:
        if kind == wire.LET_GO and words[0] in self._held:
            os.close(self._held.pop(words[0]))
