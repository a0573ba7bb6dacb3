"""The tasks that the input makes, less those that an earlier run has finished."""

import threading
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from queue import SimpleQueue

from uemfs.cli.map.journal import Journal
from uemfs.cli.map.spill_file import Extent, SpillFile
from uemfs.cli.map.template import Task, Template
from uemfs.client.background import in_background


class MapPlan:
    """A task has three numbers, which are equal in a first run that loses nothing.

    Its `place` is among the tasks of this run, its `index` in the job's list, and its `number`,
    which is its UEM_TASK, stays the same in all runs.
    """

    def __init__(self, journal: Journal | None, retries: int) -> None:
        self.skipped = 0
        self.is_complete = False
        self.refusal: OSError | None = None  # the tasks before a bad input still run
        self.numbers = array("Q")  # by place
        self.places = array("Q")  # by index
        self._journal, self._retries = journal, retries
        self._lines = SpillFile()
        self._offsets = array("Q", [0])
        self._repeats: Counter[int] = Counter()
        self._collected = 0
        self._is_reading = True
        self._steps: SimpleQueue[Callable[[], bytes]] = SimpleQueue()
        self._may_read = threading.Semaphore()

    def __len__(self) -> int:
        return len(self.numbers)

    def text(self, template: Template, inputs: Iterable[list[bytes]]) -> Iterator[bytes]:
        """The task list, as the inputs come. It stays open while a task may have to be repeated.

        An empty piece says that only such repeats can follow.
        """
        reading = in_background(partial(self._read, template, inputs))
        reading.add_done_callback(lambda _: self._steps.put(partial(self._end, reading.result)))
        while self._is_reading:
            if text := self._steps.get()():
                yield text
        if self._retries and self._collected < len(self):
            yield b""
        while self._retries and self._collected < len(self):
            if text := self._steps.get()():
                yield text

    def repeat(self, place: int) -> bool:
        """Whether a task whose output was lost will run again."""
        self._repeats[place] += 1
        if has_tries := self._repeats[place] <= self._retries:
            self._steps.put(lambda: self._listed([place], [self._line(place)]))
        return has_tries

    def note_collected(self) -> None:
        self._collected += 1
        if self._retries and self._collected == len(self):
            self._steps.put(bytes)

    def line(self, place: int) -> tuple[int, bytes]:
        """With its number."""
        return self.numbers[place], self._line(place).rstrip(b"\n")

    def close(self) -> None:
        self._lines.close()

    def _line(self, place: int) -> bytes:
        return b"".join(self._lines.get(Extent(*self._offsets[place : place + 2])))

    def _read(self, template: Template, inputs: Iterable[list[bytes]]) -> None:
        for some in inputs:
            self._add(template.tasks(some))
        self._add(template.tasks([], last=True))
        self.is_complete = True

    def _end(self, outcome: Callable[[], None]) -> bytes:
        try:
            outcome()
        except OSError as error:
            self.refusal = error
        self._is_reading = False
        return b""

    def _add(self, tasks: list[Task]) -> None:
        first, journal = len(self), self._journal
        if journal:
            numbered = zip(journal.number(it.inputs for it in tasks), tasks, strict=True)
            due = [(number, task) for number, task in numbered if not journal.is_done(number)]
        else:
            due = list(enumerate(tasks, first))
        self.skipped += len(tasks) - len(due)
        if not due:
            return
        lines = [task.line + b"\n" for _, task in due]
        start = self._lines.put([b"".join(lines)]).start
        self._offsets.extend(start + end for end in accumulate(map(len, lines)))
        self.numbers.extend(number for number, _ in due)

        def step() -> bytes:
            self._may_read.release()
            return self._listed(range(first, first + len(lines)), lines)

        self._may_read.acquire()
        self._steps.put(step)

    def _listed(self, places: Iterable[int], lines: list[bytes]) -> bytes:
        text = []
        for place, line in zip(places, lines, strict=True):
            number = self.numbers[place]
            text.append(line if number == len(self.places) else with_number(number, line))
            self.places.append(place)
        return b"".join(text)


def with_number(number: int, line: bytes) -> bytes:
    return b"UEM_TASK=%d; %s" % (number, line)
