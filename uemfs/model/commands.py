"""How a line of a `ctl` file becomes a command. What each verb does is in `uemfs/verbs/`."""

import codecs
import errno
import json
import re
from typing import NamedTuple

MAX_LINE_BYTES = 2 << 20
MAX_PATH_BYTES = 4096

_WORD = re.compile(rb"""(?>[^\s'"\\]++|'[^']*+'|"(?>[^"\\]++|\\.)*+"|\\.)++""", re.DOTALL)
_QUOTING = re.compile(rb"""'([^']*+)'|"((?>[^"\\]++|\\.)*+)"|\\(.)""", re.DOTALL)
_ESCAPED_IN_QUOTES = re.compile(rb"""\\([$`"\\])""")
_BLANKS = re.compile(rb"\s*")


class Command(NamedTuple):
    """Arguments are bytes, as those of a process are."""

    verb: str
    arguments: tuple[bytes, ...] = ()

    @property
    def words(self) -> list[str]:
        return [word.decode(errors="backslashreplace") for word in self.arguments]


def parse_line(line: bytes) -> Command | None:
    """The command on one line, or None for a blank line or a comment. Raises EINVAL."""
    line = line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r").lstrip()
    if not line or line.startswith(b"#"):
        return None
    first, *rest = line.split(None, 1)
    if line.startswith(b"["):
        words = _from_json(line)
    else:
        words = [first, *rest] if first.lower() == b"sh" else _from_shell(line)
    if any(b"\0" in word for word in words):
        raise OSError(errno.EINVAL, "a command cannot hold a NUL byte; is the text UTF-16?")
    return Command(words[0].decode(errors="backslashreplace").lower(), tuple(words[1:]))


def _from_json(line: bytes) -> list[bytes]:
    try:
        words = json.loads(line.decode(errors="surrogateescape"))
        if words and all(isinstance(word, str) for word in words):
            return [word.encode(errors="surrogateescape") for word in words]
        fault = "each element must be a string, and the first the verb"
    except (ValueError, RecursionError) as error:
        fault = str(error)
    raise OSError(errno.EINVAL, f"a line that starts with [ must be a JSON array: {fault}")


def _from_shell(line: bytes) -> list[bytes]:
    words, position = [], 0
    while word := _WORD.match(line, position):
        words.append(_QUOTING.sub(_unquote, word.group()))
        position = _BLANKS.match(line, word.end()).end()  # type: ignore[union-attr]
    if position == len(line):
        return words
    stray = chr(line[position])
    fault = "a backslash ends the line" if stray == "\\" else f"unbalanced quote {stray}"
    raise OSError(
        errno.EINVAL,
        f"{fault} at column {position + 1}; a command is one line, or a JSON array of its words",
    )


def _unquote(match: re.Match[bytes]) -> bytes:
    single, double, escaped = match.groups()
    if double is not None:
        return _ESCAPED_IN_QUOTES.sub(rb"\1", double)
    return escaped if single is None else single
