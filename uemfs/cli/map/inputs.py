"""The inputs of `uem map`: from standard input, or from the words after `:::`."""

import csv
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, product

from uemfs.cli.parser import Misuse
from uemfs.model import tasklist
from uemfs.model.tasklist import BYTE_ORDER_MARK, MAX_COMMAND_BYTES

COLUMN_END = b"\0"  # between the parts of an input that several `:::` make

_SOURCE = b":::"
_OTHER_SOURCES = {
    b"::::": "give the file as standard input",
    b"::::+": "`paste` the files into standard input, and give --colsep '\\t'",
    b":::+": "give the pairs as lines of standard input, with --colsep",
}
_COMBINATIONS_AT_ONCE = 4096


def split_sources(words: Sequence[bytes]) -> tuple[list[bytes], list[list[bytes]]]:
    """The command, and the words after each `:::`."""
    groups: list[list[bytes]] = [[]]
    for word in words:
        if word in _OTHER_SOURCES:
            raise Misuse(f"there is no `{word.decode()}`; {_OTHER_SOURCES[word]}")
        if word == _SOURCE:
            groups.append([])
        else:
            groups[-1].append(word)
    if not all(groups[1:]):
        raise Misuse("`:::` needs inputs after it")
    return groups[0], groups[1:]


def read_inputs(
    command: Sequence[bytes], sources: list[list[bytes]], chunks: Iterable[bytes], separator: bytes
) -> Iterator[list[bytes]]:
    """Some at a time, as they come. With no command, each is a command."""
    if sources:
        combinations = map((COLUMN_END if command else b" ").join, product(*sources))
        return iter(lambda: list(islice(combinations, _COMBINATIONS_AT_ONCE)), [])
    return inputs_in(chunks, separator) if command or separator != b"\n" else _commands_in(chunks)


def inputs_in(chunks: Iterable[bytes], separator: bytes) -> Iterator[list[bytes]]:
    """The inputs that each chunk completes."""
    rest, count = b"", 0
    for chunk in chunks:
        *records, rest = (rest + chunk).split(separator)
        if separator == b"\n" and not count and not records and len(rest) > MAX_COMMAND_BYTES:
            _refuse_cr(rest)
        _check([*records, rest], count)
        count += len(records)
        yield _tidy(records, separator)
    if separator == b"\n" and not count:
        _refuse_cr(rest)
    yield _tidy([rest], separator)


def column_splitter(separator: bytes) -> Callable[[bytes], list[bytes]]:
    """For --colsep. Blanks around a column are no part of it."""
    if separator in (b",", b";"):
        return lambda line: [os.fsencode(it).strip() for it in _csv_row(line, separator)]
    try:
        pattern = re.compile(re.escape(separator) if len(separator) == 1 else separator)
    except re.error as error:
        raise Misuse(f"--colsep takes one character or a regular expression: {error}") from None
    if pattern.fullmatch(b""):
        raise Misuse("--colsep must not match the empty text; give the likes of , or '\\t' or ' +'")
    if pattern.fullmatch(b"  "):  # as in a table that is aligned with spaces
        return lambda line: pattern.split(line.strip(b" "))[:: pattern.groups + 1]
    return lambda line: [it.strip() for it in pattern.split(line)[:: pattern.groups + 1]]


def _csv_row(line: bytes, separator: bytes) -> list[str]:
    rows = csv.reader(
        [os.fsdecode(line).strip()],
        delimiter=separator.decode(),
        skipinitialspace=True,
        strict=True,
    )
    try:
        return next(rows)
    except csv.Error as error:
        raise ValueError(f"is no row of a CSV file ({error})") from None


def _commands_in(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    tail, count = b"", 0
    for chunk in _with_last_newline(chunks):
        text = tail + chunk
        if b"\0" in text:
            _check(text.split(b"\n"), count)
        tasklist.check(text, count, "the input")
        whole = text[: tasklist.whole_size(text)]
        tail, count = text[len(whole) :], count + whole.count(b"\n")
        yield tasklist.commands_in(whole)
    if tail:
        cause = "asks for a next line, and the input ends there; finish the command"
        raise OSError(errno.EINVAL, f"the command on line {count + 1} {cause}")


def _with_last_newline(chunks: Iterable[bytes]) -> Iterator[bytes]:
    last = b"\n"
    for chunk in chunks:
        last = chunk or last
        yield chunk
    if not last.endswith(b"\n"):
        yield b"\n"


def _refuse_cr(text: bytes) -> None:
    if b"\r" in text.rstrip(b"\r"):
        raise OSError(errno.EINVAL, "the input's lines end with CR alone; convert it to LF")


def _check(records: list[bytes], count: int) -> None:
    for number, record in enumerate(records, count + 1):
        if b"\0" in record:
            cause = "holds a NUL byte; give -0 if those part the inputs, and UTF-8 for UTF-16"
            raise OSError(errno.EINVAL, f"line {number} of the input {cause}")
        if len(record) > MAX_COMMAND_BYTES:
            cause = f"is longer than {MAX_COMMAND_BYTES} bytes; put it in a file, and pass the name"
            raise OSError(errno.E2BIG, f"input {number} {cause}")


def _tidy(records: list[bytes], separator: bytes) -> list[bytes]:
    if separator == b"\0":
        return [record for record in records if record]
    lines = (record.removeprefix(BYTE_ORDER_MARK).rstrip(b"\r") for record in records)
    return [line for line in lines if line.strip()]
