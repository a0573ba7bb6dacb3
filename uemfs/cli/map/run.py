"""One run of `uem map` on the cluster. Threads do the work, and the main one handles signals."""

import errno
import re
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import chain
from queue import Empty, SimpleQueue

from uemfs.cli import signals
from uemfs.cli.attached import suspend
from uemfs.cli.map.collector import OutputCollector
from uemfs.cli.map.plan import MapPlan
from uemfs.cli.run import wait_for_nodes
from uemfs.cli.streams import complain
from uemfs.client.background import in_background
from uemfs.client.job import Job, send
from uemfs.client.session import Session

NAME = "uem map"

_SUMMED_UP = re.compile(  # a reason that the list of failures gives too
    r"(a task failed:|\d+ of \d+ tasks failed, first) task \d+ on \S+ with status \d+"
)


class MapRun:
    def __init__(self, session: Session, plan: MapPlan, collector: OutputCollector) -> None:
        self._session, self._plan, self._collector = session, plan, collector
        self._job: Job | None = None
        self._refusal: OSError | None = None
        self._released: Future[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._job is not None

    def run(self, terms: str, settings: bytes, text: Iterator[bytes]) -> int:
        """The exit status."""
        events: SimpleQueue[Callable[[], None]] = SimpleQueue()  # safe in a signal handler
        signals.handle([signal.SIGTSTP], lambda _: events.put(self._suspend))
        work = in_background(partial(self._work, terms, settings, text))
        work.add_done_callback(lambda _: events.put(lambda: None))
        try:
            while not work.done():
                with suppress(Empty):
                    events.get(timeout=signals.TICK_S)()
            return work.result()
        finally:
            signals.restore([signal.SIGTSTP])
            self._collector.stop()
            if self._job:
                self._released = in_background(self._job.close)

    def await_release(self) -> None:
        """Briefly, since our exit releases the job as well."""
        if self._released:
            with suppress(OSError):
                self._released.result(signals.CLEAN_UP_S / 2)

    def _suspend(self) -> None:
        if self._job:
            suspend(self._job, NAME)
        else:
            signals.stop_self()

    def _work(self, terms: str, settings: bytes, text: Iterator[bytes]) -> int:
        status = 0
        if first := next(text, None):
            self._job = job = wait_for_nodes(self._session, terms, NAME)
            send(job, settings)
            feeding = in_background(partial(self._feed, job, chain([first], text)))
            self._collector.collect(self._session, job)
            self._collector.close()
            status = self._final_status(job)
            if feeding.done():
                feeding.result()
        if refusal := self._refusal or self._plan.refusal:
            raise refusal
        return status

    def _feed(self, job: Job, text: Iterator[bytes]) -> None:
        try:
            job.run_tasks(self._shrinking(job, text))
        except OSError as error:
            if error.errno != errno.EPIPE:  # which only says that the job has ended
                self._refusal = error
                with suppress(OSError):
                    job.kill()

    def _shrinking(self, job: Job, text: Iterator[bytes]) -> Iterator[bytes]:
        for piece in text:
            if piece:
                yield piece
            else:
                with suppress(OSError):  # an older home keeps its nodes to the end
                    most = re.search(r"(?i)(?:^|/)num=(?:\w+\.\.)?(\w+)", job.info()["terms"])
                    if most:
                        job.set(f"num=1..{most[1]}")

    def _final_status(self, job: Job) -> int:
        collector, status, reason = self._collector, job.wait(), job.info()["reason"]
        if has_failed := collector.failures.count or collector.unfinished:
            complain(NAME, collector.summary("never ran"))
        elif self._plan.is_complete and status:  # it was ended as it waited for a slow reader
            return 0
        if reason and not self._refusal and not _SUMMED_UP.fullmatch(reason):
            complain(NAME, reason)
        return status or int(bool(has_failed))
