"""A task's output, which waits until the task has ended so that it stays in one piece.

That of a task which runs long waits in a file, where the daemon can read it.
"""

import os

from ..share import DiskShare

HELD_BYTES = 1 << 18  # of one stream of one task; more goes to a file on the spools' disk
_COPY_BYTES = 1 << 16
_NEW_FILE = os.O_RDWR | os.O_CREAT | os.O_EXCL


class Capture:
    """What one task has written to one stream."""

    __slots__ = (
        *("_counted", "_directory", "_file", "_held", "_is_spooled", "_most_held", "_share"),
        *("_stream", "_task", "size"),
    )

    def __init__(
        self, directory: int, share: DiskShare, is_spooled: bool, task: bytes, stream: int
    ) -> None:
        self.size = 0
        self._task, self._stream = task, stream
        self._most_held = HELD_BYTES
        self._directory = directory
        self._share = share
        self._is_spooled = is_spooled
        self._held = bytearray()
        self._file: int | None = None
        self._counted = 0

    def needs_disk(self, more: int) -> bool:
        return self._is_spooled or self.size + more > HELD_BYTES

    def add(self, data: bytes) -> None:
        """Raises OSError if there is no room for what came before; `data` is kept even then."""
        self._held += data
        self.size += len(data)
        self._count(self.size if self.needs_disk(0) else 0)
        if len(self._held) > self._most_held:
            self._write_out()

    def show(self) -> None:
        """From now on, keep the file up to date."""
        if self._is_spooled and self._most_held:
            self._most_held = 0
            self._write_out()

    def _write_out(self) -> None:
        try:
            if self._file is None:
                name = self._share.task_file(self._task, self._stream)
                self._file = os.open(name, _NEW_FILE, 0o600, dir_fd=self._directory)
            while self._held:
                del self._held[: os.write(self._file, self._held)]
        except OSError:
            if len(self._held) > HELD_BYTES:  # less was written only to be shown
                raise

    def shorten(self, size: int) -> None:
        """Keep only so many of the first bytes, at most `HELD_BYTES`."""
        head = b"" if self._file is None else os.pread(self._file, size, 0)
        self._held = bytearray(head + self._held[: size - len(head)])
        self.size = len(self._held)
        self.close()

    def move_to(self, descriptor: int) -> None:
        if self._file is not None:
            os.lseek(self._file, 0, os.SEEK_SET)
            while data := os.read(self._file, _COPY_BYTES):
                write_all(descriptor, data)
        write_all(descriptor, self._held)
        self.close()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None
            try:  # noqa: SIM105
                os.unlink(self._share.task_file(self._task, self._stream), dir_fd=self._directory)
            except OSError:
                pass  # the daemon clears up after the member
        self._count(0)

    def _count(self, size: int) -> None:
        self._share.add(size - self._counted)
        self._counted = size


def write_all(descriptor: int, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]
