"""One user's staged blocks on this node, by digest. It blocks, so call it from threads."""

import os
import shutil
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from uemfs.export.manifest import digest_of

_LEAST_BYTES = 4096  # what even the smallest file takes
_SHARE_OF_FREE = 1 / 4  # with a job's copies at half of it, a third stays for other users


class BlockCache:
    """Past its limit, or on a disk with little room, the blocks that were used longest ago go."""

    def __init__(self, directory: Path, limit: int) -> None:
        self._directory, self._limit = directory, limit
        self._sizes: OrderedDict[str, int] | None = None
        self._total = 0
        self._lock = threading.Lock()

    def get(self, digest: bytes) -> bytes | None:
        """A block that the disk has damaged counts as absent."""
        path = self._directory / digest.hex()
        try:
            block = path.read_bytes()
            os.utime(path)  # the order outlasts this daemon
        except OSError:
            return None
        if digest_of(block) != digest:
            return None
        with self._lock, suppress(KeyError):
            self._index().move_to_end(path.name)
        return block

    def put(self, digest: bytes, block: bytes) -> None:
        """The caller has verified it. If there is no room, it is not kept."""
        path = self._directory / digest.hex()
        with self._lock, suppress(OSError):
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
            limit = min(self._limit, shutil.disk_usage(self._directory).free * _SHARE_OF_FREE)
            sizes = self._index()
            self._total -= sizes.pop(path.name, 0)
            sizes[path.name] = max(len(block), _LEAST_BYTES)
            self._total += sizes[path.name]
            while self._total > limit:
                name, size = sizes.popitem(last=False)
                self._total -= size
                (self._directory / name).unlink(missing_ok=True)
            if path.name in sizes:
                path.write_bytes(block)  # one that is cut short fails its digest

    def _index(self) -> OrderedDict[str, int]:
        if self._sizes is None:
            found = [(it.stat(), it.name) for it in self._directory.glob("*")]
            found.sort(key=lambda pair: pair[0].st_mtime_ns)
            self._sizes = OrderedDict((name, max(it.st_size, _LEAST_BYTES)) for it, name in found)
            self._total = sum(self._sizes.values())
        return self._sizes
