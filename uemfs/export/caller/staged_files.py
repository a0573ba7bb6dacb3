"""Staged files, as the export server serves them."""

import errno
import os
import stat
import threading
from collections.abc import Collection, Iterator, Sequence

from uemfs.export import manifest, wire
from uemfs.export.manifest import (
    BLOCK_BYTES,
    MAX_ENTRIES,
    MAX_MANIFEST_BYTES,
    ManifestEntry,
    digest_of,
)

_NOT_YET_S = 0.02  # short, since every node asks


class StagedFiles:
    """The files are read in the background, and again for each block that a node lacks."""

    def __init__(self, paths: Sequence[str], barred: Collection[str] = ()) -> None:
        """Directories whose real paths are `barred` are sent empty."""
        self._barred = barred
        self._places: dict[bytes, tuple[str, int]] = {}  # of each block: its file and offset
        self._manifest: dict[bytes, bytes] = {}
        self._contents: bytes | OSError = b""
        self._scanned, self._closed = threading.Event(), False
        for path in paths:
            mode = os.stat(path).st_mode
            if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                raise OSError(errno.EINVAL, "it is neither a plain file nor a directory", path)
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        threading.Thread(target=self._scan, args=(paths,), daemon=True).start()

    def answer(self, kind: bytes, request: bytes) -> bytes:
        if kind == wire.BLOCK:
            return self._manifest.get(request) or self._block(request)
        if kind != wire.CONTENTS:
            raise OSError(errno.EINVAL, "staged files are asked for by their digests")
        self._scanned.wait(_NOT_YET_S)
        if isinstance(self._contents, OSError):
            raise self._contents
        return self._contents

    def close(self) -> None:
        self._closed = True

    def _block(self, digest: bytes) -> bytes:
        if digest not in self._places:
            raise OSError(errno.ENOENT, "no staged file has such a block")
        path, offset = self._places[digest]
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            block = os.pread(file.fileno(), BLOCK_BYTES, offset)
        if digest_of(block) != digest:
            raise OSError(errno.ESTALE, "it has changed since it was staged", path)
        return block

    def _scan(self, paths: Sequence[str]) -> None:
        try:
            entries: list[ManifestEntry] = []
            for entry in self._entries(paths):
                entries.append(entry)
                if len(entries) > MAX_ENTRIES:
                    raise OSError(errno.E2BIG, f"at most {MAX_ENTRIES:,} files may be staged")
            data = manifest.encode(entries)
            if len(data) > MAX_MANIFEST_BYTES:
                raise OSError(errno.E2BIG, f"the list of files is over {MAX_MANIFEST_BYTES} bytes")
            blocks = [data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES)]
            self._manifest = {digest_of(block): block for block in blocks}
            self._contents = b"".join(map(digest_of, blocks))
        except OSError as error:
            self._contents = error
        self._scanned.set()

    def _entries(self, paths: Sequence[str]) -> Iterator[ManifestEntry]:
        """A link that is named is followed. One inside a directory stays a link."""
        waiting = [(path, os.stat(path)) for path in paths]
        while waiting:
            path, status = waiting.pop()
            head = os.fsencode(path), status.st_mode, status.st_mtime_ns
            if stat.S_ISREG(status.st_mode):
                yield ManifestEntry(*head, *self._digest_blocks(path))
            elif stat.S_ISLNK(status.st_mode):
                yield ManifestEntry(*head, 0, os.readlink(head[0]))
            elif stat.S_ISDIR(status.st_mode):
                yield ManifestEntry(*head)
                if os.path.realpath(path) not in self._barred:
                    inside = (f"{path}/{name}" for name in os.listdir(path))
                    waiting += ((it, os.lstat(it)) for it in inside)

    def _digest_blocks(self, path: str) -> tuple[int, bytes]:
        size, digests = 0, []
        with open(path, "rb") as file:
            while block := file.read(BLOCK_BYTES):
                if self._closed:
                    raise OSError(errno.ECANCELED, "the job has ended")
                digests.append(digest_of(block))
                self._places[digests[-1]] = path, size
                size += len(block)
        return size, b"".join(digests)
