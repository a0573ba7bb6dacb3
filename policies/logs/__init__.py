"""Readers of workload logs. A fault raises ValueError, which names the line."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from uemfs.policies.logs import history_file, sacct, swf
from uemfs.policies.logs.workload import LoggedJob, Workload

__all__ = ["LoggedJob", "Workload", "opened", "parse", "read"]

MAX_TITLE_LINES = 10

_GZIP = b"\x1f\x8b"


def read(path: Path, columns: Sequence[str] = ()) -> Workload:
    """`columns` names those of a sacct export with no header."""
    with opened(path) as text:
        return parse(text, columns)


@contextmanager
def opened(path: Path) -> Iterator[Iterable[str]]:
    """The lines of a file, plain or gzip, or of `-`. A ValueError is given the file's name."""
    is_input = str(path) == "-"
    name = "standard input" if is_input else path
    with open(0 if is_input else path, "rb", closefd=not is_input) as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        # Only names and comments can hold anything but ASCII.
        with io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace") as text:
            try:
                yield text
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise ValueError(f"{name} is a damaged gzip file: {error}") from None
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


def parse(text: Iterable[str], columns: Sequence[str] = ()) -> Workload:
    """The first line after any title shows the format."""
    number = 0

    def counted(lines: Iterable[tuple[int, str]]) -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007
            yield line

    filled = _filled_lines(text)
    head = list(islice(filled, MAX_TITLE_LINES + 1))
    if not head:
        raise ValueError("the log is empty")
    titles = next((at for at, (_, line) in enumerate(head) if _may_begin(line, columns)), 0)
    rest = counted(chain(head[titles:], filled))
    first = next(rest)
    if "\0" in first:
        raise ValueError("the log is not UTF-8 text or gzip; save it as UTF-8, or unpack it")
    whole = chain([first], rest)  # a tab at either end may separate fields
    bare, lines = first.strip(), map(str.strip, whole)
    try:
        if bare in ("{", "["):
            raise ValueError(f"JSON that is not one object a line cannot be read; {sacct.EXPORT}")
        if bare.startswith(("{", "[")):
            return history_file.read(lines)
        if not bare.startswith(";") and (delimiter := sacct.delimiter_of(first, columns)):
            return sacct.read(whole, columns, delimiter)
        if bare.startswith(";") or bare[0].isdigit():
            return swf.read(lines)
        raise ValueError(
            f"{bare[:40]!r} begins neither Standard Workload Format, nor the output of "
            "sacct -P, nor a uemfs history file"
        )
    except ValueError as error:
        raise ValueError(f"line {number}: {error}") from None


def _filled_lines(text: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text, 1):
        line = line.lstrip("\ufeff")
        if (bare := line.strip()).strip("|,;") and not bare.startswith("#"):
            yield number, line


def _may_begin(line: str, columns: Sequence[str]) -> bool:
    bare = line.strip()
    if "\0" in bare or bare.startswith("{") or bare == "[":
        return True
    with suppress(ValueError):
        return swf.may_begin(bare) or sacct.may_begin(line, columns)
    return True  # for its reader to say what is wrong
