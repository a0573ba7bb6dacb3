"""The export server. It serves the files of one `export` or `stage` until their jobs end."""

import errno
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from uemfs.client.caller import is_within, mount_points
from uemfs.client.session import Session
from uemfs.client.text import parse_info
from uemfs.export import wire
from uemfs.export.caller.directory import ExportedDirectory
from uemfs.export.caller.staged_files import StagedFiles
from uemfs.export.message_file import MessageFile
from uemfs.model.export import MAX_PATHS

THREADS = 4
UNCLAIMED_S = 30.0

_SYSTEM = "/", "/dev", "/proc", "/sys"


class ExportServer:
    """It alone decides which files are served: nothing that a daemon sends can widen that."""

    def __init__(self, session: Session, verb: str, directory: str, words: Sequence[str]) -> None:
        """The paths are looked at only when a job claims them, so a fault reaches `errors`."""
        token = os.urandom(16).hex()
        self.name = f"{token}@{parse_info(session.read_file('info'))['name']}"
        self.ended = threading.Event()
        self._session, self._verb, self._directory, self._words = session, verb, directory, words
        self._files: ExportedDirectory | StagedFiles | None = None
        self._paths: list[str] = []
        self._jobs: set[str] = set()
        self._lock = threading.Lock()
        self._serving = THREADS
        self._file = MessageFile(session, f"loans/{token}", os.O_RDWR)

    def start(self) -> None:
        for _ in range(THREADS):
            threading.Thread(target=self._serve, name="uemfs-export", daemon=True).start()
        self._expiry = threading.Timer(UNCLAIMED_S, self.withdraw)
        self._expiry.daemon = True
        self._expiry.start()

    def withdraw(self) -> None:
        """End it, unless a job has claimed it."""
        self._expiry.cancel()
        if not self._jobs:
            with suppress(OSError):
                self._file.close()

    def _serve(self) -> None:
        try:
            with suppress(OSError), self._file:  # until it is closed, or the server stays away
                while True:
                    self._file.send(self._reply(self._file.read(0, self._file.max_io)))
        finally:
            with self._lock:
                self._serving -= 1
                if not self._serving:
                    if self._files:
                        self._files.close()
                    self.ended.set()

    def _reply(self, request: bytes) -> bytes:
        (number,), at = wire.REQUEST_HEADER.unpack_from(request), wire.REQUEST_HEADER.size
        try:
            failure, answer = 0, self._answer(request[at : at + 1], request[at + 1 :])
        except OSError as error:
            failure, answer = error.errno or errno.EIO, self._error_text(error)
        return wire.REPLY_HEADER.pack(number, failure) + answer

    def _answer(self, kind: bytes, body: bytes) -> bytes:
        if kind == wire.CLAIM:
            return self._claim(os.fsdecode(body))
        if not self._files:
            raise OSError(errno.EINVAL, "no job has claimed the files")
        return self._files.answer(kind, body)

    def _claim(self, job: str) -> bytes:
        with self._lock:
            self._files = self._files or self._open()
            if job not in self._jobs:
                self._jobs.add(job)
                threading.Thread(target=self._await_job, args=(job,), daemon=True).start()
        return os.fsencode("\0".join([self._verb, *self._paths]))

    def _await_job(self, job: str) -> None:
        path = f"proc/{job}/wait"  # which fails if the job has been released
        with suppress(OSError), self._session.open(path, os.O_RDONLY, insist=True) as file:
            file.read(0, file.max_io)
        self._jobs.discard(job)
        self.withdraw()

    def _open(self) -> ExportedDirectory | StagedFiles:
        if len(self._words) > MAX_PATHS:
            raise OSError(errno.E2BIG, f"it takes {MAX_PATHS} paths; name their directory")
        if not all(self._words):
            raise OSError(errno.EINVAL, "a path is empty")
        paths = [_absolute(os.path.join(self._directory, word)) for word in self._words]
        if self._verb == "export":  # the job's directory is known by its real path
            paths.append(os.path.realpath(paths[0]))
        self._paths, trees = list(dict.fromkeys(paths)), mount_points()
        for path in self._paths:
            if path in _SYSTEM or path.startswith("/proc/"):
                raise OSError(errno.EINVAL, "a job needs its node's own", path)
            if is_within(path, trees):
                raise OSError(errno.EINVAL, "it is in the cluster's own tree", path)
        return (
            ExportedDirectory(paths[0], trees)
            if self._verb == "export"
            else StagedFiles(self._paths, trees)
        )

    def _error_text(self, error: OSError) -> bytes:
        subject = f" {error.filename!r}" if isinstance(error.filename, str) else ""
        return f"cannot {self._verb}{subject}: {error.strerror}".encode(errors="backslashreplace")


def _absolute(path: str) -> str:
    """As it was typed, unless `..` after a link would make that another file."""
    plain = "/" + os.path.normpath(path).lstrip("/")
    is_same = os.path.realpath(plain) == os.path.realpath(path)
    return plain if is_same else os.path.realpath(path)
