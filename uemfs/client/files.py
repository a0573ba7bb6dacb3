"""Open files of a session. Each kind has its own way to go on after a lost connection."""

from __future__ import annotations

import errno
import os
import sys
import threading

from uemfs.client.text import command

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Protocol, Self, TypeAlias, TypeVar

    from uemfs.ninep.blocking import AttachedTree, BlockingFile

    Interrupted: TypeAlias = Callable[[], bool] | None
    T = TypeVar("T")

    class Reconnecting(Protocol):
        """What a file needs of its Session."""

        address: str

        def repeat(
            self,
            action: Callable[[AttachedTree], T],
            interrupted: Interrupted = None,
            insist: bool = False,
        ) -> T: ...
        def watch(self, on_return: Callable[[], None] | None = None) -> None: ...
        def unwatch(self, on_return: Callable[[], None]) -> None: ...


# Files whose bytes are the same at each offset however often they are opened.
_STREAMS = frozenset(
    {"stdout", "stderr", "wait", "events", "tasks", "results", "details", "failed", "history"}
)


def is_in_cwd(path: str) -> bool:
    """Whether it is a member's `cwd` or beneath one, where no name has a special meaning."""
    names = path.split("/") if "/cwd" in path else []
    return any(
        name == "cwd" and rank.isdigit() and (job == "self" or job.partition(".")[2][-1:].isdigit())
        for job, rank, name in zip(names, names[1:], names[2:], strict=False)
    )


class UnconfirmedWrite(OSError):
    """The connection was lost during a write, which may or may not have taken effect."""


class SessionFile:
    """Reads reopen the file and go on. A write is sent once at most."""

    max_io: int

    def __init__(
        self,
        session: Reconnecting,
        path: str,
        flags: int,
        interrupted: Interrupted = None,
        insist: bool = False,
    ) -> None:
        self._session = session
        self._path = path
        self._flags = flags
        self._insist = insist
        self._opening = threading.Lock()
        self._opened: tuple[AttachedTree, BlockingFile] | None = None
        self._closed = False
        self._first_read_from: BlockingFile | None = None
        self._line_begun_in: BlockingFile | None = None
        if flags & os.O_ACCMODE != os.O_RDONLY:
            session.watch()  # so that a loss before a write is not taken for one during it
        self.max_io = self._repeat(lambda file: file.max_io, interrupted)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object, _is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # An unfinished generator gets here as Python exits. By then our globals may be gone and
        # the thread that reads the replies frozen; the exit will close the file anyway.
        if not _is_exiting():
            self.close()

    def read(self, offset: int, count: int, interrupted: Interrupted = None) -> bytes:
        def attempt(file: BlockingFile) -> bytes:
            if offset == 0 or self._first_read_from is None:
                self._first_read_from = file
            elif self._first_read_from is not file and not self._is_stream():
                raise OSError(
                    errno.ESTALE, f"the server restarted while {self._path} was read; read it again"
                )
            return file.read(offset, count, interrupted)

        return self._repeat(attempt, interrupted)

    def chunks(self, limit: int | None = None) -> Iterator[bytes]:
        """The file piece by piece as it comes, until it ends or `limit` bytes have come."""
        offset = 0
        while (limit is None or offset < limit) and (chunk := self.read(offset, self.max_io)):
            offset += len(chunk)
            yield chunk

    def write(self, data: bytes, interrupted: Interrupted = None) -> int:
        def attempt(root: AttachedTree) -> int:
            file = self._file(root, interrupted)
            if self._line_begun_in not in (None, file):
                raise OSError(
                    errno.ESTALE,
                    f"the server restarted in the middle of a line to {self._path};"
                    " open it again and send the whole line",
                )
            self._line_begun_in = None
            try:
                count = file.write(data, interrupted)
            except ConnectionResetError:
                raise self._unconfirmed() from None
            if not data[:count].endswith(b"\n"):
                self._line_begun_in = file
            return count

        return self._session.repeat(attempt, interrupted)

    def write_all(self, data: bytes, interrupted: Interrupted = None) -> None:
        while data:
            data = data[self.write(data, interrupted) :]

    def size(self) -> int:
        return self._repeat(lambda file: file.size())

    def measure(self) -> int | None:
        return self._repeat(lambda file: file.measure())

    def close(self) -> None:
        with self._opening:
            opened, self._opened, self._closed = self._opened, None, True
        try:
            if opened and self._flags & os.O_ACCMODE == os.O_RDONLY:
                opened[1].abandon()  # a reader's close has nothing to report
            elif opened:
                opened[1].close()
        except ConnectionResetError:
            if self._line_begun_in:  # closing would have run it
                raise self._unconfirmed() from None

    def abandon(self) -> None:
        """Close it without waiting for the answer."""
        with self._opening:
            opened, self._opened, self._closed = self._opened, None, True
        if opened:
            opened[1].abandon()

    def _unconfirmed(self) -> UnconfirmedWrite:
        return UnconfirmedWrite(
            errno.EHOSTDOWN,
            f"the server at {self._session.address} went away during a write to"
            f" {self._path}; look whether it took effect before you repeat it",
        )

    def _is_stream(self) -> bool:
        # A server's own `events` starts anew at each open.
        is_stream = self._path != "events" and self._path.rpartition("/")[2] in _STREAMS
        return is_stream or is_in_cwd(self._path)

    def _repeat(self, action: Callable[[BlockingFile], T], interrupted: Interrupted = None) -> T:
        return self._session.repeat(
            lambda root: action(self._file(root, interrupted)), interrupted, self._insist
        )

    def _file(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        with self._opening:
            if self._closed:
                raise OSError(errno.EBADF, f"{self._path} has been closed")
            if not self._opened or self._opened[0] is not root:
                self._opened = root, self._open(root, interrupted)
            return self._opened[1]

    def _open(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        return root.open(self._path, self._flags, interrupted)


class OpenClone(SessionFile):
    """A new job's ctl. It is opened again by the job's id, so that no second job is made."""

    job_id = ""  # stays empty for a write-only clone, which cannot be asked
    _made = False

    def read(self, offset: int, count: int, interrupted: Interrupted = None) -> bytes:
        if not self.job_id:
            return super().read(offset, count, interrupted)
        return f"{self.job_id}\n".encode()[offset : offset + count]

    def close(self) -> None:
        self._session.unwatch(self._hold_again)
        super().close()

    def _open(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        return self._open_ctl(root, interrupted) if self._made else self._make(root, interrupted)

    def _make(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        # A job made just before a loss has no command, so its home soon releases it.
        file = root.open(self._path, self._flags, interrupted)
        if self._flags & os.O_ACCMODE != os.O_WRONLY:
            try:
                self.job_id = file.read(0, file.max_io).decode().strip()
            except BaseException:
                file.close()
                raise
        self._made = True
        if self._flags & os.O_ACCMODE == os.O_RDWR:
            self._session.watch(self._hold_again)
        return file

    def _open_ctl(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        if not self.job_id:
            raise OSError(
                errno.ESTALE, f"the server restarted while {self._path} was open; open it again"
            )
        file = root.open(f"proc/{self.job_id}/ctl", self._flags, interrupted)
        if self._flags & os.O_ACCMODE == os.O_RDWR:
            try:
                file.write(command("hold"))
            except BaseException:
                file.close()
                raise
        return file

    def _hold_again(self) -> None:
        try:
            self._repeat(lambda file: None)
        except OSError:
            return  # the job is gone, as its holder hears at the next call


class UnrepeatedFile(SessionFile):
    """`.submit` or `.run`. Opened again, it would lack the settings that were written before."""

    _was_open = False

    def _open(self, root: AttachedTree, interrupted: Interrupted) -> BlockingFile:
        if self._was_open:
            raise OSError(errno.ESTALE, f"the server restarted while {self._path} was open")
        file, self._was_open = super()._open(root, interrupted), True
        return file


class InputFile(SessionFile):
    """A job's stdin or task list. Its size says how much of a broken write arrived."""

    _position: int | None = None

    def write(self, data: bytes, interrupted: Interrupted = None) -> int:
        start = self.size() if self._position is None else self._position
        self._position = None  # in doubt until the write is answered
        sent = False

        def attempt(file: BlockingFile) -> int:
            nonlocal sent
            if sent and (arrived := file.size() - start) > 0:
                return min(arrived, len(data))
            sent = True
            return file.write(data, interrupted)

        count = self._repeat(attempt, interrupted)
        self._position = start + count
        return count

    def close(self) -> None:
        """Closing ends the input, so the server must hear of it even after a restart."""
        try:
            writes = self._flags & os.O_ACCMODE != os.O_RDONLY
            if writes and not self._closed and not self._flags & os.O_APPEND:
                self._repeat(lambda file: file.close())
        except OSError as error:
            if error.errno != errno.EPIPE:  # it had ended already
                raise
        finally:
            super().close()
