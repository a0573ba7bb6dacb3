"""Printing each task's output as it ends, and keeping count."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from uemfs.cli.map.failures import Failures
from uemfs.cli.map.fetching import Fetcher
from uemfs.cli.map.journal import Journal
from uemfs.cli.map.plan import MapPlan
from uemfs.cli.map.progress import Bar
from uemfs.cli.map.spill_file import Extent, SpillFile
from uemfs.cli.streams import STDERR, STDOUT, copy
from uemfs.client.job import Job
from uemfs.client.session import Session
from uemfs.client.text import parse_info
from uemfs.model.outcome import LOST


@dataclass
class OutputCollector:
    """Tasks are known here by their places in the plan."""

    plan: MapPlan
    journal: Journal | None
    failures: Failures
    spill: SpillFile | None  # with --keep-order, for the output of tasks that end early
    bar: Bar | None

    def __post_init__(self) -> None:
        self.ended = 0
        self._early: dict[int, tuple[int, Extent, Extent]] = {}
        self._turn = 0
        self._unprinted = 0  # tasks that have ended, and whose output has not all been printed
        self._has_begun = self._is_stopped = False

    def collect(self, session: Session, job: Job) -> None:
        """Return when no more tasks will end."""
        stdout, stderr = (Fetcher(session, f"proc/{job.id}/{it}") for it in ("stdout", "stderr"))
        rest, self._has_begun = b"", True
        self._draw()
        for chunk in job.stream("details"):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                index, status, started, _, stdout_size, stderr_size = line.split()[:6]
                outputs = stdout.take(int(stdout_size)), stderr.take(int(stderr_size))
                if self._is_stopped:
                    return
                is_lost = int(status) == LOST and not float(started)
                reason = _reason(session, job, int(index)) if is_lost else ""
                place = self.plan.places[int(index)]
                self._on_result(place, int(status), reason, int(stdout_size), *outputs)
            self._draw()
        for task in sorted(self._early):  # some before them never ran
            self._print_early(task)

    def stop(self) -> None:
        """From any thread. What ends from now on was ended by us, so it does not count."""
        self._is_stopped = True

    def close(self) -> None:
        bar, self.bar = self.bar, None
        if bar and self._has_begun:
            with suppress(OSError):  # the terminal may have gone
                bar.draw(*self._counts(), last=True)

    @property
    def unfinished(self) -> int:
        return len(self.plan) - self.ended

    def summary(self, verb_for_unfinished: str) -> str:
        counts = f"{self.failures.count} of {len(self.plan)} tasks failed"
        if self.unfinished:
            counts += f", and {self.unfinished} {verb_for_unfinished}"
        if self._unprinted:
            counts += f"; the output of {self._unprinted} that had ended is missing or cut short"
        return "\n".join([counts, *self.failures.summary()])

    def _on_result(
        self,
        task: int,
        status: int,
        reason: str,
        size: int,
        stdout: Iterable[bytes] | OSError,
        stderr: Iterable[bytes] | OSError,
    ) -> None:
        if loss := next((it for it in (stdout, stderr) if isinstance(it, OSError)), None):
            if not status and self.plan.repeat(task):
                return
            status, reason = status or LOST, str(loss.strerror).removeprefix("this part of ")
        stdout = () if isinstance(stdout, OSError) else stdout
        stderr = () if isinstance(stderr, OSError) else stderr
        if status:
            stderr = self.failures.add(*self.plan.line(task), status, reason, stderr)
        elif self.journal and self.journal.keeps_output:
            self.journal.add(self.plan.numbers[task], size, stdout)
            stdout = ()
        self.ended += 1
        self._unprinted += 1
        if self.spill and task != self._turn:
            self._early[task] = status, self.spill.put(stdout), self.spill.put(stderr)
        else:
            self._print(task, status, stdout, stderr)
            while self._turn in self._early:
                self._print_early(self._turn)
        self.plan.note_collected()

    def _print_early(self, task: int) -> None:
        assert self.spill
        status, stdout, stderr = self._early.pop(task)
        self._print(task, status, self.spill.get(stdout), self.spill.get(stderr))

    def _print(
        self, task: int, status: int, stdout: Iterable[bytes], stderr: Iterable[bytes]
    ) -> None:
        for chunks, descriptor in ((stdout, STDOUT), (stderr, STDERR)):
            for chunk in chunks:
                if bar := self.bar:
                    bar.clear()
                copy([chunk], descriptor)
        self._turn = task + 1
        self._unprinted -= 1
        # Only now, so that no interruption loses the output of a task that is then skipped.
        if self.journal and not self.journal.keeps_output and not status:
            self.journal.add(self.plan.numbers[task])

    def _counts(self) -> tuple[int, int, int, bool]:
        return self.ended, self.failures.count, len(self.plan), self.plan.is_complete

    def _draw(self) -> None:
        if bar := self.bar:
            bar.draw(*self._counts())


def _reason(session: Session, job: Job, index: int) -> str:
    return parse_info(session.read_file(f"proc/{job.id}/task/{index}/info")).get("reason", "")
