"""A pseudo-terminal in place of the pipes of a member's standard streams."""

import fcntl
import os
import termios

from uemfs.node.shepherd import wire
from uemfs.node.shepherd.extension import Extension
from uemfs.node.shepherd.streams import InputPipe, OutputPipe, OutputPipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_READ_BYTES = 1 << 16
_MOST_BUFFERED_BYTES = 1 << 20
_END_OF_FILE = b"\x04"


class Terminal(Extension):
    def take_streams(self, theirs: dict[int, int], outputs: OutputPipes) -> InputPipe | None:
        order = self.order
        assert order.terminal
        # The device stays open here, so that the master never hangs up under a program.
        self._master, device = os.openpty()
        os.set_blocking(self._master, False)
        termios.tcsetwinsize(self._master, order.terminal)
        numbers = [it for it in (0, 1, 2) if order.paths[it] is None and it not in theirs]
        theirs.update({number: os.dup(device) for number in numbers})
        outputs.open(0, self._master, _Screen)
        return _Keyboard(fcntl.fcntl(self._master, fcntl.F_DUPFD_CLOEXEC)) if 0 in numbers else None

    def handle(self, kind: int | str, *words: "Any") -> None:
        if kind == wire.RESIZE:
            termios.tcsetwinsize(self._master, words)


class _Screen(OutputPipe):
    def capacity(self) -> int:
        return _MOST_BUFFERED_BYTES

    def _move(self, count: int) -> int:
        try:
            data = os.read(self.pipe, min(count, _READ_BYTES))
        except BlockingIOError:
            return 0
        size = len(data)
        while data:
            written = os.write(self._spool, data)
            data, self.size = data[written:], self.size + written
        return size


class _Keyboard(InputPipe):
    _last = b"\n"

    def _add(self, data: memoryview, end: bool) -> None:
        """A terminal's input has no end but Ctrl-D, which in the middle of a line only sends it."""
        self._last = bytes(data[-1:]) or self._last
        self.pending += data
        if end:
            self.pending += _END_OF_FILE * (1 if self._last in b"\r\n" else 2)
