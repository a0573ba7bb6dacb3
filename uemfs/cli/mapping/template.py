"""Turning inputs into the lines of a task list. No shell ever reads an input as code."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from uemfs.model.tasklist import BYTE_ORDER_MARK, MAX_COMMAND_BYTES, commands_in

_PARTS: dict[bytes, Callable[[bytes], bytes]] = {
    b"{}": lambda path: path,
    b"{.}": lambda path: os.path.splitext(path)[0],
    b"{/}": os.path.basename,
    b"{//}": lambda path: os.path.dirname(path) or b".",
    b"{/.}": lambda path: os.path.splitext(os.path.basename(path))[0],
}
_PLACEHOLDER = re.compile(b"|".join(map(re.escape, _PARTS)))
_SHELL_TOKEN = re.compile(_PLACEHOLDER.pattern + rb"|\$\(|.", re.DOTALL)
_SHELLS = frozenset(b"sh ash bash dash ksh zsh".split())
_NEEDS_QUOTES = re.compile(rb"[^\w@%+=:,./-]|^$")
_SHELL_SYNTAX = re.compile(rb"[\s|&;<>$`]")
_NEWLINE = b"""'"${IFS#??}"'"""  # a task is one line; a shell's IFS is space, tab and newline


def inputs_in(chunks: Iterable[bytes], separator: bytes) -> Iterator[list[bytes]]:
    """The inputs that each chunk completes."""
    rest, count = b"", 0
    for chunk in chunks:
        *records, rest = (rest + chunk).split(separator)
        _check([*records, rest], count)
        count += len(records)
        yield _tidy(records, separator)
    if separator == b"\n" and not count and b"\r" in rest.rstrip(b"\r"):
        raise OSError(errno.EINVAL, "the input's lines end with CR alone; convert it to LF")
    yield _tidy([rest], separator)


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


class Template:
    def __init__(self, command: Sequence[bytes], batch: int) -> None:
        self._words = list(command)
        self._batch = batch
        self._waiting: list[bytes] = []
        self._is_script = len(command) == 1 and bool(_SHELL_SYNTAX.search(command[0]))
        if command and not any(map(_PLACEHOLDER.search, command)):
            self._words = [command[0] + b" {}"] if self._is_script else [*command, b"{}"]
        self._script_at = 0 if self._is_script else _script_position(command)

    def lines(self, inputs: list[bytes], last: bool = False) -> list[bytes]:
        """The tasks that these inputs complete."""
        if not self._words:
            return [line for text in inputs for line in _as_command(text)]
        waiting, size = self._waiting + inputs, self._batch
        end = len(waiting) if last else len(waiting) - len(waiting) % size
        self._waiting = waiting[end:]
        return [line for at in range(0, end, size) for line in self._fit(waiting[at : at + size])]

    def _fit(self, inputs: list[bytes]) -> list[bytes]:
        line, half = self._line(inputs), len(inputs) // 2
        if len(line) <= MAX_COMMAND_BYTES or not half:
            return [line]
        return self._fit(inputs[:half]) + self._fit(inputs[half:])

    def _line(self, inputs: list[bytes]) -> bytes:
        words = [b"sh", b"-c"] if self._is_script else []
        for position, word in enumerate(self._words):
            if not _PLACEHOLDER.search(word):
                words.append(word)
            elif position == self._script_at:
                words.append(_script(word, inputs))
            else:
                words += (_filled(word, text) for text in inputs)
        return _exec(words)


def _exec(words: list[bytes]) -> bytes:
    return b"exec " + b" ".join(map(_quoted, words)).replace(b"\n", _NEWLINE)


def _as_command(text: bytes) -> list[bytes]:
    return [_exec([b"sh", b"-c", text])] if b"\n" in text else commands_in(text)


def _filled(word: bytes, text: bytes) -> bytes:
    return _PLACEHOLDER.sub(lambda match: _PARTS[match[0]](text), word)


def _quoted(word: bytes) -> bytes:
    return b"'%s'" % word.replace(b"'", b"'\\''") if _NEEDS_QUOTES.search(word) else word


def _script_position(command: Sequence[bytes]) -> int | None:
    """Where the script is in the likes of `sh -c SCRIPT`."""
    in_shell = False
    for position, word in enumerate(command):
        if in_shell and re.fullmatch(rb"-[a-z]*c[a-z]*", word):
            later = range(position + 1, len(command))
            return next((it for it in later if not command[it].startswith(b"-")), None)
        in_shell = in_shell or os.path.basename(word) in _SHELLS
    return None


def _script(script: bytes, inputs: list[bytes]) -> bytes:
    """The script with variables for its placeholders, led by their assignments."""
    variables: dict[bytes, bytes] = {}
    pieces, open_marks, escaped = [], [b""], False
    for token in _SHELL_TOKEN.findall(script):
        quote = open_marks[-1] if open_marks[-1] in (b"'", b'"') else b""
        if token in _PARTS and not escaped:
            values = (_PARTS[token](text) for text in inputs)
            names = [variables.setdefault(it, b"uem_%d" % len(variables)) for it in values]
            token = quote + b" ".join(b'"$%s"' % name for name in names) + quote
        elif escaped:
            pass
        elif token == quote or (token, open_marks[-1]) in ((b")", b"$("), (b"`", b"`")):
            open_marks.pop()
        elif (token in (b"'", b'"') and not quote) or (token in (b"$(", b"`") and quote != b"'"):
            open_marks.append(token)
        escaped = token == b"\\" and not escaped and quote != b"'"
        pieces.append(token)
    assignments = b"".join(b"%s=%s; " % (name, _quoted(it)) for it, name in variables.items())
    return assignments + b"".join(pieces)
