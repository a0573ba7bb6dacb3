"""The tasks that the input makes, less those that an earlier run has finished."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate

from uemfs.cli.mapping.journal import Journal
from uemfs.cli.mapping.shelf import Extent, Shelf
from uemfs.cli.mapping.template import Template


class Plan:
    def __init__(self, journal: Journal | None) -> None:
        self.skipped = 0
        self.complete = False
        self.keys: list[bytes] = []  # in the journal, by index
        self._journal = journal
        self._lines = Shelf()
        self._offsets = array("Q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def text(self, template: Template, inputs: Iterable[list[bytes]]) -> Iterator[bytes]:
        """The task list, as the inputs come."""
        for some in inputs:
            yield from self._add(template.lines(some))
        yield from self._add(template.lines([], last=True))
        self.complete = True

    def line(self, task: int) -> bytes:
        return b"".join(self._lines.get(Extent(*self._offsets[task : task + 2]))).rstrip(b"\n")

    def close(self) -> None:
        self._lines.close()

    def _add(self, lines: list[bytes]) -> Iterator[bytes]:
        lines = [line + b"\n" for line in lines if self._is_due(line)]
        if lines:
            start = self._lines.put(lines).start
            self._offsets.extend(start + end for end in accumulate(map(len, lines)))
            yield b"".join(lines)

    def _is_due(self, line: bytes) -> bool:
        if self._journal is None:
            return True
        key = self._journal.key(line)
        if key in self._journal:
            self.skipped += 1
            return False
        self.keys.append(key)
        return True
