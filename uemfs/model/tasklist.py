"""The text of a task list: a shell command on each line, which may go on in the next."""

import errno
import re
from collections.abc import Iterator

MAX_COMMAND_BYTES = (1 << 17) - 1  # the longest argument that Linux passes to a shell
MAX_LIST_BYTES = 1 << 30
BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_BLOCK_BYTES = 1 << 15
_NUMBER = re.compile(rb"UEM_TASK=\d{1,10}; ")  # which the shell is not given
_MAY_GO_ON = re.compile(rb"[\\|&][ \t\r]*+[\n#]")
_TOKEN = rb"""
    [^\n\r'"\\\#|&$]++
  | \\\r*+\n
  | \\[^\r]
  | \$'(?:[^'\\\n]|\\.)*+'
  | '[^'\n]*+'
  | "(?:[^"\\\n]|\\\r*+\n|\\.)*+"
  | (?P<operator>\|&?|&&)(?:[ \t\r]*+(?:\#[^\n]*+)?\n)++
  | (?P<comment>(?:(?<![^ \t\n;&|(])|(?<=\xef\xbb\xbf))\#[^\n]*+)
  | [^\n]
"""
_TOKENS = re.compile(_TOKEN, re.VERBOSE)
_COMMAND = re.compile(b"(?:%s)*+" % re.sub(rb"\?P<\w+>", b"?:", _TOKEN), re.VERBOSE)
_CONTINUATION = re.compile(rb"\\\r*+\n")
_LONE_CR = re.compile(rb"\r[^\r\n]")
_SPOILT_CONTINUATION = re.compile(rb"\\(?<=[ \t]\\)[ \t]++\r*+\n")


def commands_in(text: bytes, joined: bool = True) -> list[bytes]:
    """One for each line that is neither blank nor a comment, `joined` with its continuations."""
    if joined:
        pieces, at = list[bytes](), 0
        for start, end in _continued(text):
            pieces += text[at:start], _on_one_line(text[start:end])
            at = end
        text = b"".join([*pieces, text[at:]])
    # Lists joined by `cat` may have a byte order mark at any line's start.
    lines = (line.removeprefix(BYTE_ORDER_MARK).rstrip(b"\r") for line in text.split(b"\n"))
    return [line for line in lines if line.lstrip()[:1] not in b"#"]


def whole_size(text: bytes) -> int:
    """Where the last command that has ended does so."""
    return len(text) - len(cut_into_blocks(text)[1])


def cut_into_blocks(text: bytes, joined: bool = True) -> tuple[list[bytes], bytes]:
    """Runs of whole commands, and the unfinished one that follows them."""
    spans = list(_continued(text)) if joined else []
    size = spans[-1][0] if spans and spans[-1][1] == len(text) else text.rfind(b"\n") + 1
    blocks, start, continued, span = [], 0, iter(spans), (-1, -1)
    while start < size:
        end = text.index(b"\n", min(start + _BLOCK_BYTES, size - 1))
        while span[1] < end:
            span = next(continued, (size, size))
        end = (span[1] if span[0] <= end else end) + 1
        blocks.append(text[start:end])
        start = end
    return blocks, text[start:]


def check(text: bytes, lines_before: int, name: str = "the task list") -> None:
    """Refuse text that no shell could be given, or that it would not read as it is meant."""

    def refusal(at: int, cause: str, number: int = errno.EINVAL) -> OSError:
        line = lines_before + text.count(b"\n", 0, at) + 1
        return OSError(number, f"line {line} of {name} {cause}")

    if (at := text.find(b"\0")) >= 0:
        raise refusal(at, "holds a NUL byte; save the list as UTF-8, not UTF-16")
    for start, end in _lines_with(_LONE_CR, text):
        for token in _TOKENS.finditer(text, start, end):
            if end == len(text) and token[0] in (b"'", b'"'):
                break  # the next write may close it
            is_bare = token[0] == b"\r" or token["comment"]
            if is_bare and _LONE_CR.search(text, token.start(), token.end() + 1):
                raise refusal(start, "ends with CR alone; convert the line ends to LF")
    for start, end in _lines_with(_SPOILT_CONTINUATION, text):
        if not any(token["comment"] for token in _TOKENS.finditer(text, start, end)):
            cause = "has a blank after its last `\\`; remove that, or write ' ' if it is meant"
            raise refusal(start, cause)
    if len(text) > MAX_COMMAND_BYTES:
        for start, end in (*_long_lines(text), *_continued(text)):
            number = _NUMBER.match(text, start)
            if end - (number.end() if number else start) > MAX_COMMAND_BYTES:
                cause = f"is longer than {MAX_COMMAND_BYTES} bytes; put the command in a script"
                raise refusal(start, cause, errno.E2BIG)


def _continued(text: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each command that goes on past a newline."""
    end = 0
    while found := _MAY_GO_ON.search(text, end):
        command = _COMMAND.match(text, start := text.rfind(b"\n", 0, found.start()) + 1)
        assert command
        if text.find(b"\n", start, end := command.end()) >= 0:
            yield start, end


def _on_one_line(command: bytes) -> bytes:
    if b"#" not in command and b"\n" not in (line := _CONTINUATION.sub(b"", command)):
        return line
    return _TOKENS.sub(
        lambda it: it["operator"] + b" " if it["operator"] else _CONTINUATION.sub(b"", it[0]),
        command,
    )


def _lines_with(pattern: re.Pattern[bytes], text: bytes) -> Iterator[tuple[int, int]]:
    at = 0
    while found := pattern.search(text, at):
        at = text.find(b"\n", found.start()) + 1 or len(text) + 1
        yield text.rfind(b"\n", 0, found.start()) + 1, at - 1


def _long_lines(text: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > MAX_COMMAND_BYTES:
        end = text.rfind(b"\n", start, start + MAX_COMMAND_BYTES + 1)
        if end < 0:
            end = (text.find(b"\n", start) + 1 or len(text) + 1) - 1
            yield start, end
        start = end + 1
