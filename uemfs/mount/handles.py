"""The files that are open in the mount."""

import contextlib
import errno
import os
import time

from uemfs.client.ctl_filter import MAKING_JOBS, takes_commands
from uemfs.client.files import OpenClone, SessionFile, is_in_cwd
from uemfs.client.session import Session
from uemfs.fuse.calls import FuseCall
from uemfs.mount import processes
from uemfs.mount.cancelling import cancellation_of
from uemfs.mount.ctl_writer import CtlWriter
from uemfs.mount.users import User
from uemfs.ninep.limits import SHORT_READ_BYTES

STREAMS = frozenset({"stdout", "stderr", "wait", "events", "results", "details", "failed"})
_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NOFOLLOW
_RETRY_S = 0.1
_LEAST_READ_BYTES = 4096
_READ_GROWTH = 4


def open_handle(
    user: User, path: str, flags: int, call: FuseCall, mountpoint: str
) -> "MountHandle":
    if call.cancelled():
        raise InterruptedError(errno.EINTR, "the caller has gone")
    file = user.session.open(path, flags & _FLAGS, cancellation_of(call))
    if is_in_cwd(path):
        return CwdHandle(file, flags, False, None)
    commands = CtlWriter(user.session, file, call, mountpoint) if takes_commands(path) else None
    if not isinstance(file, OpenClone):
        directory, _, name = path.rpartition("/")
        if name in MAKING_JOBS:
            file.write_all(processes.caller_line(call.pid, mountpoint))
        blocks = name in STREAMS and not directory.endswith("/log")
        return _HANDLES.get(name, MountHandle)(file, flags, blocks, commands)
    clone = MountCloneHandle(user.session, file, commands, flags, call, mountpoint)
    if call.cancelled():  # the job came just too late, and nobody will learn its id
        clone.discard()
        raise InterruptedError(errno.EINTR, "the caller has gone")
    return clone


class MountHandle:
    """Keeps the last reply, since the bytes at an offset of one open file never change."""

    def __init__(
        self, file: SessionFile, flags: int, blocks: bool, commands: CtlWriter | None
    ) -> None:
        self._file, self._commands = file, commands
        self._blocks = blocks
        self._is_ctl = bool(commands) and flags & os.O_ACCMODE != os.O_RDONLY
        self._is_passive = bool(flags & os.O_NOFOLLOW)
        self.opened_ns = time.time_ns()
        self.expected = 0  # the size that a stat gave the opener just before
        self._size = 0  # as the kernel was last told
        self._reply = 0, b""  # its offset and bytes

    @property
    def is_sized(self) -> bool:
        return self._size > 0

    def is_as_expected(self) -> bool:
        """Whether it has an end, and that is not past where its opener may stop."""
        size = self._file.measure()
        return size is not None and not 0 < self.expected < size

    def size(self) -> int:
        """0 if it is not known, which tells programs to read to the end."""
        if self._is_ctl or (self._blocks and self._size):
            return self._size
        try:
            self._size = self._file.measure() or 0
        except OSError as error:
            # Others will meet the error when they read, but a walker would take 0 for empty.
            if self._is_passive or (error.errno == errno.ENOENT and not self._blocks):
                raise
        return self._size

    def read(self, offset: int, count: int, call: FuseCall) -> bytes:
        """Never short within the file's size, where `tail` would take that for the end."""
        trusts_stat = count > 1 and offset + count == self.expected and not self.is_sized
        if trusts_stat and not self.is_as_expected():
            raise OSError(errno.ESTALE, "it has grown since the stat, so the copy would be cut")
        return self._fill(offset, count, min(count, self._size - offset), call)

    def read_pages(self, offset: int, count: int, call: FuseCall) -> bytes:
        """For `sendfile`, `splice` and `mmap`, to which a short read is the end of the file."""
        return self._fill(offset, count, count, call)

    def _fill(self, offset: int, count: int, least: int, call: FuseCall) -> bytes:
        data = more = self._read_some(offset, count, call)
        while more and len(data) < least:
            more = self._read_some(offset + len(data), count - len(data), call)
            data += more
        return data

    def _read_some(self, offset: int, count: int, call: FuseCall) -> bytes:
        start, data = self._reply
        if not start <= offset < start + len(data):
            # Ask for more the faster it comes, since a round trip costs more than the bytes.
            wanted = max(count, _LEAST_READ_BYTES, _READ_GROWTH * len(data))
            start, data = self._reply = offset, self._fetch(offset, wanted, call)
        return data[offset - start : offset - start + count]

    def write(self, data: bytes, call: FuseCall) -> int:
        if call.cancelled():
            raise InterruptedError(errno.EINTR, "the caller has gone")
        if self._commands:
            return self._commands.write(data, call)
        return self._file.write(data, cancellation_of(call))

    def close(self) -> None:
        with self._file:
            if self._commands:
                self._commands.finish()

    def _fetch(self, offset: int, count: int, call: FuseCall) -> bytes:
        """A stream waits for its server, however long that is away."""
        while True:
            try:
                return self._file.read(offset, count, cancellation_of(call))
            except OSError as error:
                if error.errno != errno.EHOSTDOWN or not self._blocks or call.cancelled():
                    raise
            time.sleep(_RETRY_S)


class WaitHandle(MountHandle):
    """It has one line, so the server need not be asked whether more will come."""

    def _fetch(self, offset: int, count: int, call: FuseCall) -> bytes:
        start, data = self._reply
        if offset == start + len(data) and data.endswith(b"\n"):
            return b""
        return super()._fetch(offset, count, call)


class SnapshotHandle(MountHandle):
    """Its content never changes, so the server is asked for its size once, and not for its end.

    A short reply cannot stand for the size: an answer that lacks a part has none, and ends in an
    error.
    """

    def size(self) -> int:
        return self._size or super().size()

    def _fetch(self, offset: int, count: int, call: FuseCall) -> bytes:
        start, data = self._reply
        if data and offset == start + len(data) == self._size:
            return b""
        return super()._fetch(offset, count, call)


class CwdHandle(MountHandle):
    """A file on a node's disk. Any of its bytes may change, so none are kept."""

    def read(self, offset: int, count: int, call: FuseCall) -> bytes:
        data = more = self._fetch(offset, count, call)
        while len(data) < count and len(more) >= SHORT_READ_BYTES:  # less comes only at the end
            more = self._fetch(offset + len(data), count - len(data), call)
            data += more
        return data


_HANDLES = {"wait": WaitHandle, "info": SnapshotHandle, "status": SnapshotHandle}


class MountCloneHandle(MountHandle):
    """Tells the new job whose directory, environment and umask it is to have."""

    def __init__(
        self,
        session: Session,
        clone: OpenClone,
        commands: CtlWriter | None,
        flags: int,
        call: FuseCall,
        mountpoint: str,
    ) -> None:
        super().__init__(clone, flags, False, commands)
        self._session = session
        self._id = clone.job_id
        self._uid = call.uid
        self._mountpoint = mountpoint
        self._writable = flags & os.O_ACCMODE != os.O_RDONLY
        # Taken now, since the opener may be gone by the time that another process writes.
        self._opener = processes.caller_line(call.pid, mountpoint) if self._writable else b""
        self._reader: int | None = None
        self._written = False
        self._id_offset = 0

    def read(self, offset: int, count: int, call: FuseCall) -> bytes:
        if offset < self._id_offset:
            self._id_offset = 0
        data = self._file.read(offset - self._id_offset, count)
        # The mount may run as root, and must not show one user another's environment.
        if data and call.pid != self._reader and call.uid == self._uid:
            if reader := processes.caller_line(call.pid, self._mountpoint):
                self._command(reader)
                self._opener = b""
            self._reader = call.pid
        return data

    def write(self, data: bytes, call: FuseCall) -> int:
        if self._opener:
            self._command(self._opener)
            self._opener = b""
        self._written = True
        return super().write(data, call)

    def size(self) -> int:
        return 0

    def moved_to(self, offset: int) -> None:
        """A write moves the file's position too, but must not skip an id that is still unread."""
        if self._reader is None:
            self._id_offset = offset

    def discard(self) -> None:
        with contextlib.suppress(OSError), self._file:
            self._command(b"release\n")

    def _command(self, line: bytes) -> None:
        if self._writable and not self._written:  # later, the handle may be in mid-line
            self._file.write_all(line)
        else:
            with self._session.open(f"proc/{self._id}/ctl", os.O_WRONLY) as ctl:
                ctl.write_all(line)
                ctl.abandon()  # after a whole line, its close has nothing to report
