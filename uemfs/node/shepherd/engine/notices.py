"""How a task engine tells its shepherd that it has no room for its tasks' output."""

import os
import select

from .. import wire
from ..extension import Extension

_READ_BYTES = 1 << 16


class Notices(Extension):
    def open(self, theirs: dict[int, int]) -> None:
        self._pipe, theirs[wire.NOTICES] = os.pipe()
        self._waiters = 0

    def watch(self, poll: "select.poll") -> None:
        if self._pipe >= 0:
            poll.register(self._pipe, select.POLLIN)

    def on_turn(self, ready: dict[int, int]) -> None:
        if self._pipe not in ready:
            return
        if not (notices := os.read(self._pipe, _READ_BYTES)):
            self._pipe = -1
        for notice in notices.decode(errors="replace").splitlines():
            kind, _, text = notice.partition(" ")
            if kind == "fail":
                self.fail(None, text)
            else:
                self._waiters += 1 if kind == "wait" else -1
                self.blocked = text if self._waiters else ""
