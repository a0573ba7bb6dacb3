"""Printing each task's output as it ends, and keeping count."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from uemfs.cli.mapping.failures import Failures
from uemfs.cli.mapping.journal import Journal
from uemfs.cli.mapping.plan import Plan
from uemfs.cli.mapping.progress import Bar
from uemfs.cli.mapping.shelf import Extent, Shelf
from uemfs.cli.streams import STDERR, STDOUT, copy
from uemfs.client.background import in_background
from uemfs.client.job import Job


class Collector:
    def __init__(
        self,
        plan: Plan,
        journal: Journal | None,
        failures: Failures,
        in_order: bool,
        bar: Bar | None,
    ) -> None:
        self.ended = 0
        self._plan = plan
        self._journal = journal
        self._bar = bar
        self.failures = failures
        self._shelf = Shelf() if in_order else None
        self._early: dict[int, tuple[int, Extent, Extent]] = {}
        self._turn = 0

    def collect(self, job: Job) -> None:
        """Return when no more tasks will end."""
        stdout, stderr = _Reader(job.stream("stdout")), _Reader(job.stream("stderr"))
        rest = b""
        try:
            self._draw()
            for chunk in job.stream("details"):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    index, status, _, _, stdout_size, stderr_size = line.split()[:6]
                    outputs = stdout.take(int(stdout_size)), stderr.take(int(stderr_size))
                    self._on_ended(int(index), int(status), int(stdout_size), *outputs)
                self._draw()
            for task in sorted(self._early):  # some before them never ran
                self._print_early(task)
        finally:
            self._draw(last=True)
            if self._shelf:
                self._shelf.close()

    @property
    def unfinished(self) -> int:
        return len(self._plan) - self.ended

    def summary(self, fate: str) -> str:
        counts = f"{self.failures.count} of {len(self._plan)} tasks failed"
        if self.unfinished:
            counts += f", and {self.unfinished} {fate}"
        return "\n".join([counts, *self.failures.summary()])

    def _on_ended(
        self, task: int, status: int, size: int, stdout: Iterable[bytes], stderr: Iterable[bytes]
    ) -> None:
        self.ended += 1
        if status:
            stderr = self.failures.add(task, self._plan.line(task), status, stderr)
        elif self._journal and self._journal.keeps_output:
            self._journal.add(self._plan.keys[task], size, stdout)
        if self._shelf and task != self._turn:
            self._early[task] = status, self._shelf.put(stdout), self._shelf.put(stderr)
            return
        self._print(task, status, stdout, stderr)
        while self._turn in self._early:
            self._print_early(self._turn)

    def _print_early(self, task: int) -> None:
        assert self._shelf
        status, stdout, stderr = self._early.pop(task)
        self._print(task, status, self._shelf.get(stdout), self._shelf.get(stderr))

    def _print(
        self, task: int, status: int, stdout: Iterable[bytes], stderr: Iterable[bytes]
    ) -> None:
        for chunks, descriptor in ((stdout, STDOUT), (stderr, STDERR)):
            for chunk in chunks:
                if self._bar:
                    self._bar.clear()
                copy([chunk], descriptor)
        self._turn = task + 1
        # Only now, so that no interruption loses the output of a task that is then skipped.
        if self._journal and not self._journal.keeps_output and not status:
            self._journal.add(self._plan.keys[task], 0, ())

    def _draw(self, last: bool = False) -> None:
        if self._bar:
            counts = self.ended, self.failures.count, len(self._plan)
            self._bar.draw(*counts, self._plan.complete, last)


class _Reader:
    """It always asks for the next chunk, since that is what lets the nodes drop the last."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._next = self._ask()
        self._held = memoryview(b"")

    def take(self, count: int) -> Iterator[bytes]:
        while count and (held := self._held or self._receive()):
            chunk, self._held = bytes(held[:count]), held[count:]
            count -= len(chunk)
            yield chunk

    def _ask(self) -> Future[bytes]:
        return in_background(lambda: next(self._chunks, b""))

    def _receive(self) -> memoryview:
        chunk, self._next = self._next.result(), self._ask()
        return memoryview(chunk)
