"""A `ctl` file: writes are put together into lines, and each line is a command."""

import asyncio
import errno
from collections.abc import Awaitable, Callable

from uemfs.model.commands import MAX_LINE_BYTES, Command, parse_line
from uemfs.ninep.files import READ_WRITE, Access, File, Handle
from uemfs.tree.base import Snapshot

MAX_UNTERMINATED_BYTES = 1024  # shells write longer lines in pieces
LINES_PER_TURN = 16  # then other clients have theirs

RunCommand = Callable[[Command], Awaitable[None]]


class Ctl(File):
    mode = READ_WRITE
    waits_for = "the command to finish"

    def __init__(self, run: RunCommand) -> None:
        self._run = run

    async def open(self, access: Access) -> Handle:
        return CtlHandle(self._run)


class CtlHandle(Snapshot):
    def __init__(self, run: RunCommand, text: str = "") -> None:
        super().__init__(text.encode())
        self._run = run
        self._line = bytearray()
        self._writes = 0
        self._is_skipping = False  # the rest of a line whose start was in a write that failed

    async def write(self, data: bytes) -> None:
        *ends, rest = bytes(data).split(b"\n")
        verbs = []
        try:
            for number, end in enumerate(ends, 1):
                if number % LINES_PER_TURN == 0:
                    await asyncio.sleep(0)
                line = self._take(end)
                self._line, self._is_skipping = bytearray(), False
                if command := self._parse(bytes(line)):
                    verbs.append(command.verb)
                    await self._run(command)
            self._take(rest)
        except BaseException:
            self._line, self._is_skipping = bytearray(), bool(rest)
            raise
        finally:
            self._writes += bool(rest) or verbs != ["caller"]  # a mount inserts `caller` by itself

    async def close(self, orderly: bool) -> None:
        line = bytes(self._line)
        if not line.strip() or line.lstrip().startswith(b"#"):
            return
        if not orderly or self._writes > 1 or len(line) >= MAX_UNTERMINATED_BYTES:
            raise OSError(
                errno.EINVAL,
                "a command with no newline may have been cut short, so it was not run;"
                " end each with a newline",
            )
        if command := parse_line(line):
            await self._run(command)

    def _parse(self, line: bytes) -> Command | None:
        return parse_line(line)

    def _take(self, piece: bytes) -> bytearray:
        if not self._is_skipping:
            self._line += piece
        if len(self._line) > MAX_LINE_BYTES:
            raise OSError(
                errno.E2BIG, f"a command may have {MAX_LINE_BYTES >> 20} MiB; put it in a script"
            )
        return self._line
