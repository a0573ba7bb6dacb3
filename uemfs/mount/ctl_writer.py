"""Writes to a ctl. For `export` and `stage`, a process with the opener's rights serves them."""

import errno
import os
import pwd
from collections.abc import Sequence

from uemfs.client.ctl_filter import CtlFilter
from uemfs.client.files import SessionFile
from uemfs.client.session import Session
from uemfs.export.caller.process import ExportServerProcess
from uemfs.fuse.calls import FuseCall
from uemfs.mount import processes
from uemfs.mount.cancelling import cancellation_of


class CtlWriter:
    """Writes to one open ctl. The kernel sends them one at a time."""

    def __init__(
        self, session: Session, file: SessionFile, opening: FuseCall, mountpoint: str
    ) -> None:
        self._file, self._uid, self._mountpoint = file, opening.uid, mountpoint
        self._call, self._directory = opening, ""
        self._filter = CtlFilter(session, self._send, self._start_server)

    def write(self, data: bytes, call: FuseCall) -> int:
        self._call = call
        self._filter.write(data)
        if not data.endswith(b"\n"):  # by the close, the writer may be gone
            self._locate_writer()
        return len(data)

    def finish(self) -> None:
        self._filter.finish()

    def _send(self, data: bytes) -> None:
        self._file.write_all(data, cancellation_of(self._call))

    def _locate_writer(self) -> None:
        self._directory = processes.working_directory(self._call.pid, self._mountpoint)

    def _start_server(
        self, session: Session, verb: str, words: Sequence[str]
    ) -> ExportServerProcess:
        # Otherwise a set-user-id program could be made to export, by having its output sent here.
        if self._call.uid != self._uid:
            raise OSError(
                errno.EACCES, "only the user who opened a ctl may export files through it"
            )
        if not self._call.done:
            self._locate_writer()
        if self._uid == os.geteuid():
            return ExportServerProcess(
                session, verb, words, self._directory or os.path.expanduser("~")
            )
        user = pwd.getpwuid(self._uid)
        ids = user.pw_uid, user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)
        return ExportServerProcess(session, verb, words, self._directory or user.pw_dir, ids=ids)
