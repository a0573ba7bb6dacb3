"""Making a job in one round trip, by the files `.submit` and `.run`."""

from __future__ import annotations

import os
import time

from uemfs.client.files import OpenClone
from uemfs.client.text import join
from uemfs.ninep.codec import MAX_IO_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from uemfs.client.files import Interrupted
    from uemfs.client.session import Session
    from uemfs.ninep.blocking import AttachedTree, BlockingFile

_MAX_LINES_BYTES = MAX_IO_BYTES - 100  # with `once`, they fit in one message


class NeedsClone(Exception):
    """Nothing was made: the server is older, the path has no such file, or the lines are long."""


class Submission:
    """It may be sent again after a lost connection, and still makes one job at most."""

    def __init__(self, path: str, lines: bytes) -> None:
        if len(lines) > _MAX_LINES_BYTES:
            raise NeedsClone
        self.path, self._lines = path, lines
        self._key = os.urandom(12).hex().encode()
        self._first_sent: float | None = None

    def send(self, root: AttachedTree) -> tuple[BlockingFile, bytes]:
        """The open file, and what was first read from it."""
        now, is_first = time.clock_gettime(time.CLOCK_BOOTTIME), self._first_sent is None
        self._first_sent = self._first_sent or now
        age = b"" if is_first else b',"%.3f"' % (now - self._first_sent)
        answer = root.exchange(self.path, b'["once","%b"%b]\n%b' % (self._key, age, self._lines))
        if answer is None:
            raise NeedsClone
        return answer


def submit(session: Session, terms: str, lines: bytes) -> str:
    """The id of the queued job."""
    submission = Submission(join("queue", terms, ".submit"), lines)
    session.watch()  # so that a loss before this is not taken for one during it
    file, answer = session.repeat(submission.send)
    file.abandon()
    return answer.decode().strip()


class OpenRun(OpenClone):
    """The handle of a held job that has started. `result` is empty unless it has also ended."""

    def __init__(self, session: Session, terms: str, lines: bytes) -> None:
        self._submission = Submission(join("wait", terms, ".run"), lines)
        super().__init__(session, self._submission.path, os.O_RDWR | os.O_APPEND)

    def raise_start_fault(self) -> None:
        """Once it has ended: raise the reason, if its program could not start."""
        self._session.repeat(self._submission.send)[0].abandon()

    def _make(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        file, answer = self._submission.send(root)
        job_id, _, self.result = answer.partition(b"\n")
        self.job_id, self._made = job_id.decode(), True
        self._session.watch(self._hold_again)
        return file
