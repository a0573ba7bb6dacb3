"""The inputs' numbers and the tasks that have succeeded, for `--resume`, `--reduce` and `-o`.

After its first line the file has entries: a line of words, of which the last is a size, and then
that many bytes.

    directory ID SIZE             where the entries that follow were made
    inputs SIZE                   digests of inputs, which get the next numbers
    done COMMAND NUMBER 0         a task has succeeded; COMMAND is a digest
    output COMMAND NUMBER SIZE    the same, with its output
"""

import errno
import fcntl
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import IO, NamedTuple

from uemfs.cli.map import journal_v1
from uemfs.cli.map.spill_file import Extent, SpillFile
from uemfs.cli.streams import complain
from uemfs.client.caller import own_directory

_HEADER = b"uem map journal 2\n"
_ENTRY = re.compile(
    rb"(directory \d{1,9}|inputs|(?:done|output) [0-9a-f]{24} \d{1,19}|[0-9a-f]{24}) (\d{1,19})\n"
)
_MAX_LINE_BYTES = 128
_DIGEST_BYTES = 12
_NO_OUTPUT = "tasks that were done without -o or --reduce run again, since no output was kept"


class _WorkingDirectory(NamedTuple):
    path: bytes
    inode: bytes
    journal: bytes  # its path from there

    def is_same(self, here: "_WorkingDirectory") -> bool:
        """A directory that was renamed, with the journal, is still the same. A copy is not."""
        return self.path == here.path or (self[1:] == here[1:] and not os.path.exists(self.path))


@dataclass
class _Section:
    """What was done in one directory, with one command."""

    place: _WorkingDirectory | None = None  # a journal of format 1 does not say
    numbers: dict[bytes, int] = field(default_factory=dict)
    done: dict[int, Extent | None] = field(default_factory=dict)  # with the output, if it was kept
    done_v1: dict[bytes, Extent] = field(default_factory=dict)


class Journal:
    """Without a path it is temporary. `options` are those that change what a task means."""

    def __init__(
        self, path: str | None, keeps_output: bool, words: list[bytes], options: Sequence[bytes]
    ) -> None:
        self.keeps_output = keeps_output
        self._command = _digest([b"%d" % len(words), *words, *options]).hex().encode()
        self._v1 = journal_v1.Keys(words)
        self._section = _Section()
        self._seen: Counter[bytes] = Counter()
        self._order: list[int] = []
        self._has_warned = False
        with ExitStack() as on_error:
            if path in (None, os.devnull):
                self._spill = SpillFile()
            else:
                self._open(str(path), on_error)
            on_error.pop_all()

    def number(self, tasks: Iterable[list[bytes]]) -> list[int]:
        """The numbers of the next tasks, by their inputs. Each repeat of an input has its own."""
        section, fresh, numbers = self._section, [], []
        for inputs in tasks:
            digest = _digest(inputs)
            self._seen[digest] += 1
            digest = _digest([digest, b"%d" % self._seen[digest]])
            if digest not in section.numbers:
                section.numbers[digest] = len(section.numbers)
                fresh.append(digest)
            numbers.append(section.numbers[digest])
            if section.done_v1:
                self._adopt(numbers[-1], inputs)
        if fresh:
            self._append(b"inputs", len(fresh) * _DIGEST_BYTES, [b"".join(fresh)])
        self._order += numbers
        return numbers

    def is_done(self, number: int) -> bool:
        done = self._section.done
        lacks_output = self.keeps_output and number in done and done[number] is None
        if lacks_output and not self._has_warned:
            self._has_warned = True
            complain("uem map", _NO_OUTPUT)
        return number in done and not lacks_output

    def add(self, number: int, size: int = 0, output: Iterable[bytes] = ()) -> None:
        kind = b"output" if self.keeps_output else b"done"
        end = self._append(b"%s %s %d" % (kind, self._command, number), size, output)
        self._section.done[number] = Extent(end - size, end) if self.keeps_output else None

    def outputs(self, is_input_read: bool) -> Iterator[bytes]:
        """Those of the tasks that have succeeded, in the order of the input."""
        done, order = dict(self._section.done), list(self._order)
        if not is_input_read:  # an earlier run may have come further
            order += sorted(done.keys() - set(order))
        for extent in filter(None, map(done.get, order)):
            yield from self._spill.get(extent)

    def close(self) -> None:
        self._spill.close()

    def _adopt(self, number: int, inputs: list[bytes]) -> None:
        section, (bare, with_output) = self._section, self._v1.next(inputs)
        if with_output in section.done_v1:
            section.done[number] = section.done_v1[with_output]
        elif bare in section.done_v1:
            section.done.setdefault(number, None)

    def _append(self, words: bytes, size: int, data: Iterable[bytes]) -> int:
        return self._spill.put(chain([b"%s %d\n" % (words, size)], data)).end

    def _open(self, path: str, on_error: ExitStack) -> None:
        file = on_error.enter_context(open(path, "r+b", buffering=0, opener=_or_create))  # noqa: SIM115
        _lock(file, path)
        with open(file.fileno(), "rb", closefd=False) as reader:
            header = reader.readline(_MAX_LINE_BYTES)
            if header not in (b"", _HEADER, journal_v1.HEADER):
                cause = "this is no journal of this version of `uem map`; give --resume a new file"
                raise OSError(errno.EINVAL, cause, path)
            sections, last, end = self._read(reader)
        file.truncate(end)  # what an interruption left of the last entry
        self._spill = SpillFile(file)
        if not header:
            self._spill.put([_HEADER])
        elif header != _HEADER:
            os.pwrite(file.fileno(), _HEADER, 0)
        self._enter(sections, last, path)

    def _read(self, file: IO[bytes]) -> tuple[dict[int, _Section], int, int]:
        """The sections, which of them is the last, and where the whole entries end."""
        sections, last = {0: _Section()}, 0
        size, good = os.fstat(file.fileno()).st_size, file.tell()
        while entry := _ENTRY.fullmatch(file.readline(_MAX_LINE_BYTES)):
            section, data = sections[last], Extent(file.tell(), file.tell() + int(entry[2]))
            if data.end > size:
                break
            match entry[1].split():
                case [b"directory", number]:
                    parts = file.read(int(entry[2])).split(b"\0")
                    if len(parts) != len(_WorkingDirectory._fields):
                        break
                    last = int(number)
                    sections.setdefault(last, _Section()).place = _WorkingDirectory(*parts)
                case [b"inputs"]:
                    for _ in range(*data, _DIGEST_BYTES):
                        section.numbers[file.read(_DIGEST_BYTES)] = len(section.numbers)
                case [b"done", self._command, number]:
                    section.done.setdefault(int(number), None)
                case [b"output", self._command, number]:
                    section.done[int(number)] = data
                case [key]:
                    section.done_v1[key] = data
            good = file.seek(data.end)
        return sections, last, good

    def _enter(self, sections: dict[int, _Section], last: int, path: str) -> None:
        """Go on with the section of this directory."""
        directory = os.fsencode(own_directory() or os.path.expanduser("~"))
        relative = os.path.relpath(os.fsencode(os.path.realpath(path)), directory)
        here = _WorkingDirectory(directory, b"%d" % os.stat(directory).st_ino, relative)
        ours = (n for n, it in sections.items() if it.place is None or it.place.is_same(here))
        number = next(ours, max(sections) + 1)
        if number not in sections and (other := sections[last].place):
            there = os.fsdecode(other.path)
            complain("uem map", f"{path} was made in {there}; its tasks run anew in this directory")
        self._section = sections.get(number, _Section())
        if (number, here) != (last, self._section.place):
            record = b"\0".join(here)
            self._append(b"directory %d" % number, len(record), [record])


def _digest(parts: Sequence[bytes]) -> bytes:
    joined = b"".join(b"%d %s" % (len(it), it) for it in parts)
    return hashlib.blake2b(joined, digest_size=_DIGEST_BYTES).digest()


def _or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


def _lock(file: IO[bytes], path: str) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        cause = "another `uem map` is using this file; wait for that one, or interrupt it"
        raise OSError(errno.EBUSY, cause, path) from None
    except OSError:
        return  # its file system has no locks
