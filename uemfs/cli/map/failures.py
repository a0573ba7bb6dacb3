"""Which tasks failed, and why."""

import signal
from collections.abc import Iterable, Iterator
from typing import IO

from uemfs.cli.map.plan import with_number
from uemfs.cli.streams import copy, printable
from uemfs.model.outcome import SIGNALLED

SHOWN = 10
_SHOWN_CHARS = 200
_KEPT_BYTES = 2048  # of the end of a task's standard error
_KEPT_LINES = 5
_SIGNALS = {SIGNALLED + number: number.name for number in signal.Signals}


class Failures:
    """`file` gets them all, as a task list whose comments say why."""

    def __init__(self, file: IO[bytes] | None, name: str = "") -> None:
        self.count = 0
        self._file, self._name = file, name
        self._shown: dict[int, list[str]] = {}

    def add(
        self, number: int, line: bytes, status: int, reason: str, stderr: Iterable[bytes]
    ) -> Iterator[bytes]:
        """Pass its standard error on, and note the failure at the end of that."""
        tail = b""
        for chunk in stderr:
            tail = (tail + chunk)[-_KEPT_BYTES:]
            yield chunk
        tail += b"\n" + reason.encode()
        how = f"status {status}" + (f" ({_SIGNALS[status]})" if status in _SIGNALS else "")
        said = [_text(it) for it in tail.splitlines() if it.strip()][-_KEPT_LINES:]
        self.count += 1
        if self.count <= SHOWN:
            command = _text(line.removeprefix(b"exec "))
            self._shown[number] = [f"  {how}: {command}", *(f"    {it}" for it in said[-1:])]
        if self._file:
            entry = "".join(f"# {it}\n" for it in (how, *said)).encode() + with_number(number, line)
            copy([entry + b"\n"], self._file.fileno(), self._name)

    def summary(self) -> list[str]:
        lines = [line for task in sorted(self._shown) for line in self._shown[task]]
        if (more := self.count - SHOWN) > 0:
            where = "see the file of --failures" if self._file else "--failures FILE lists them all"
            lines.append(f"  and {more} more; {where}")
        return lines


def _text(line: bytes) -> str:
    return printable(line.decode(errors="backslashreplace")[:_SHOWN_CHARS])
