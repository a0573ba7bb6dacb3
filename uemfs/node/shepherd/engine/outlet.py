"""Where an engine's processes put output and reports, one process at a time."""

import fcntl
import os

_HELD_BYTES = 1 << 18  # of one stream of one task; more goes to a temporary file
_COPY_BYTES = 1 << 16


class Capture:
    """What one task has written to one stream."""

    __slots__ = ("_directory", "_file", "_held", "size")

    def __init__(self, directory: bytes) -> None:
        self.size = 0
        self._directory = directory
        self._held = bytearray()
        self._file: int | None = None

    def add(self, data: bytes) -> None:
        """Raises OSError if there is no room for what came before; `data` is kept even then."""
        self._held += data
        self.size += len(data)
        if len(self._held) > _HELD_BYTES:
            if self._file is None:
                self._file = _nameless_file(self._directory)
            while self._held:
                del self._held[: os.write(self._file, self._held)]

    def move_to(self, descriptor: int) -> None:
        if self._file is not None:
            os.lseek(self._file, 0, os.SEEK_SET)
            while data := os.read(self._file, _COPY_BYTES):
                _write_all(descriptor, data)
            os.close(self._file)
        _write_all(descriptor, self._held)


class Outlet:
    """The turn to write is a byte in a pipe.

    A process that dies while writing takes the turn with it, so no report can ever follow
    output that the reports do not account for.
    """

    def __init__(self, outputs: tuple[int, int], spooled: tuple[bool, bool], reports: int) -> None:
        self.spooled = spooled  # or else the stream goes to a file of the job's
        self._outputs = outputs
        self._reports = reports
        self._take_turn, self._pass_turn = os.pipe()
        os.write(self._pass_turn, b".")

    def send(self, reports: list[bytes], captures: "tuple[list[Capture], ...]" = ()) -> None:
        os.read(self._take_turn, 1)
        for stream, waiting in enumerate(captures):
            if waiting:
                self._lock(stream, fcntl.LOCK_EX)
                for capture in waiting:
                    capture.move_to(self._outputs[stream])
                self._lock(stream, fcntl.LOCK_UN)
        _write_all(self._reports, b"".join(reports))
        os.write(self._pass_turn, b".")

    def _lock(self, stream: int, operation: int) -> None:
        """Other nodes may append to the same file."""
        if not self.spooled[stream]:
            try:
                fcntl.lockf(self._outputs[stream], operation)
            except OSError:  # its file system has no locks
                return


def _nameless_file(directory: bytes) -> int:
    path = b"%s/uemfs-task-%s" % (directory, os.urandom(8).hex().encode())
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def _write_all(descriptor: int, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
