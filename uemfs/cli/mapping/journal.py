"""The tasks that have succeeded, for `--resume`; with their output, for `--reduce` and `-o`.

After its first line the file has, for each task, `KEY SIZE`, a newline and that much output.
"""

import errno
import fcntl
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from uemfs.cli.mapping.shelf import Extent, Shelf
from uemfs.cli.streams import complain

_HEADER = b"uem map journal 1\n"
_ENTRY = re.compile(rb"([0-9a-f]{24}) ([0-9]{1,19})\n")
_MAX_LINE_BYTES = 64
_NO_OUTPUT = "tasks that were done without -o or --reduce run again, since no output was kept"


class Journal:
    def __init__(self, path: str | None, keeps_output: bool) -> None:
        self.keeps_output = keeps_output
        self._outputs: dict[bytes, Extent] = {}
        self._seen: Counter[bytes] = Counter()
        self._order: list[bytes] = []
        self._has_warned = False
        self._shelf = Shelf(self._open(path) if path else None)

    def key(self, line: bytes) -> bytes:
        """Call it for every task, in order. A line that is repeated has a key for each time."""
        digest = hashlib.blake2b(line, digest_size=12).digest()
        self._seen[digest] += 1
        bare, with_output = (_key(digest, self._seen[digest], it) for it in (False, True))
        key = with_output if self.keeps_output or with_output in self else bare
        if bare in self and key not in self and not self._has_warned:
            self._has_warned = True
            complain("uem map", _NO_OUTPUT)
        self._order.append(key)
        return key

    def __contains__(self, key: bytes) -> bool:
        return key in self._outputs

    def add(self, key: bytes, size: int, output: Iterable[bytes]) -> None:
        end = self._shelf.put(chain([b"%s %d\n" % (key, size)], output)).end
        self._outputs[key] = Extent(end - size, end)

    def outputs(self) -> Iterator[bytes]:
        """Those of the tasks that have succeeded, in the order of the input."""
        for key in filter(self.__contains__, self._order):
            yield from self._shelf.get(self._outputs[key])

    def close(self) -> None:
        self._shelf.close()

    def _open(self, path: str) -> IO[bytes]:
        file = open(path, "a+b")  # noqa: SIM115
        try:
            self._load(file, path)
        except BaseException:
            file.close()
            raise
        return file

    def _load(self, file: IO[bytes], path: str) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cause = "another `uem map` is using this file; wait for that one, or interrupt it"
            raise OSError(errno.EBUSY, cause, path) from None
        except OSError:
            pass  # its file system has no locks
        size = file.seek(0, os.SEEK_END)
        if not size:
            file.write(_HEADER)
            return
        file.seek(0)
        if file.readline(_MAX_LINE_BYTES) != _HEADER:
            cause = "this is no journal of this version of `uem map`; give --resume a new file"
            raise OSError(errno.EINVAL, cause, path)
        good = file.tell()
        while entry := _ENTRY.fullmatch(file.readline(_MAX_LINE_BYTES)):
            output = Extent(file.tell(), file.tell() + int(entry[2]))
            if output.end > size:
                break
            self._outputs[entry[1]] = output
            good = file.seek(output.end)
        file.truncate(good)  # what an interruption left of the last entry


def _key(digest: bytes, repeat: int, has_output: bool) -> bytes:
    named = b"%s %d %d" % (digest, repeat, has_output)
    return hashlib.blake2b(named, digest_size=12).hexdigest().encode()
