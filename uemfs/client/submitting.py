"""Making a job in one round trip, by the files `.submit` and `.run`."""

from __future__ import annotations

import errno
import os

from uemfs.client.files import OpenClone
from uemfs.client.text import join
from uemfs.model.clock import since_boot_s
from uemfs.ninep.codec import MAX_IO_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from uemfs.client.files import Interrupted
    from uemfs.client.session import Session
    from uemfs.ninep.blocking import AttachedTree, BlockingFile

_MAX_LINES_BYTES = MAX_IO_BYTES - 100  # with `once`, they fit in one message


class NeedsClone(Exception):
    """Nothing was made: the server is older, the path has no such file, or the lines are long."""


class KeyedLines:
    """A job's commands. They may be sent again after a lost connection, and still make one job."""

    def __init__(self, path: str, caller: bytes, lines: bytes) -> None:
        if len(caller) + len(lines) > _MAX_LINES_BYTES:
            raise NeedsClone
        self.path, self.caller, self._lines = path, caller, lines
        self._key = os.urandom(12).hex().encode()
        self._first_sent: float | None = None

    def text(self) -> bytes:
        """To be sent now, after `caller`."""
        now, is_first = since_boot_s(), self._first_sent is None
        self._first_sent = self._first_sent or now
        age = b"" if is_first else b" %.3f" % (now - self._first_sent)
        return b"once %b%b\n%b" % (self._key, age, self._lines)

    def send(self, root: AttachedTree) -> tuple[BlockingFile, bytes]:
        """The open file, and what was first read from it."""
        answer = root.exchange(self.path, self.caller + self.text())
        if answer is None:
            raise NeedsClone
        return answer


def submit(session: Session, terms: str, caller: bytes, lines: bytes) -> str:
    """The id of the queued job. Its `.submit` stays open for the next with those terms."""
    keyed = KeyedLines(join("queue", terms, ".submit"), caller, lines)

    def send(root: AttachedTree) -> bytes:
        use = root, keyed.path, caller
        if file := _take_open(session, use):
            try:
                answer = file.exchange(keyed.text())
            except BaseException:
                file.abandon()
                raise
        else:
            file, answer = keyed.send(root)
        session.kept_open.append((use, file))
        return answer

    session.watch()  # so that a loss before this is not taken for one during it
    return session.repeat(send).decode().strip()


def _take_open(session: Session, use: object) -> BlockingFile | None:
    try:
        last_use, file = session.kept_open.pop()
    except IndexError:
        return None
    if last_use == use:
        return file
    file.abandon()
    return None


class OpenRun(OpenClone):
    """The handle of a held job that has started. `result` is empty unless it has also ended."""

    def __init__(self, session: Session, terms: str, caller: bytes, lines: bytes) -> None:
        self._keyed = KeyedLines(join("wait", terms, ".run"), caller, lines)
        super().__init__(session, self._keyed.path, os.O_RDWR | os.O_APPEND)

    def raise_start_fault(self) -> None:
        """Once it has ended: raise the reason, if its program could not start."""
        try:
            self._session.repeat(self._keyed.send)[0].abandon()
        except OSError as error:
            if error.errno != errno.EHOSTDOWN:  # a long job may outlast the record of its key
                raise

    def _make(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        file, answer = self._keyed.send(root)
        job_id, _, self.result = answer.partition(b"\n")
        self.job_id, self._made = job_id.decode(), True
        self._session.watch(self._hold_again)
        return file
