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
# Before Python 3.11.5, `(?:…)*+` keeps what a failed round has read, and `(?>…)*+` does not.
_TOKEN = rb"""
    [^\n\r'"\\\#|&$]++
  | \\\r*+\n
  | \\[^\r]
  | \$'(?>[^'\\\n]|\\.)*+'
  | '[^'\n]*+'
  | "(?>[^"\\\n]|\\\r*+\n|\\.)*+(?:"|\\?\Z)
  | (?P<operator>\|&?|&&)(?>[ \t\r]*+(?:\#[^\n]*+)?\n)++
  | (?P<comment>(?:(?<![^ \t\n;&|(])|(?<=\xef\xbb\xbf))\#[^\n]*+)
  | [^\n]
"""
_TOKENS = re.compile(_TOKEN, re.VERBOSE)
_ANY_TOKENS = b"(?>%s)*+" % re.sub(rb"\?P<\w+>", b"?:", _TOKEN)
_COMMAND = re.compile(rb"(%s)(?:\n|\Z)" % _ANY_TOKENS, re.VERBOSE)
_WHOLE_COMMANDS = re.compile(rb"(?>%s\n)*+" % _ANY_TOKENS, re.VERBOSE)
_CONTINUATION = re.compile(rb"\\\r*+\n")
_LONE_CR = re.compile(rb"\r[^\r\n]")
_SPOILT_CONTINUATION = re.compile(rb"\\(?<=[ \t]\\)[ \t]++\r*+\n")
# How a loop, a function, a here-document or a quoted script begins, if its body is below.
_OPENINGS = tuple(
    re.compile(pattern + rb"[ \t\r]*+\n")
    for pattern in (  # each starts with plain text, which is found much faster than a choice is
        rb";[ \t]*+(?:do|then)",
        rb"\n(?<!\\\n)(?<!\\\r\n)[ \t]*+(?:do|then|\{)",
        rb"\(\)[ \t]*+\{",
        rb"""<<(?<!<<<)-?[ \t]*+['"]?[A-Z_]++['"]?(?:[ \t]*+>[^\n]{0,255}+)?""",
        rb""" -c ['"]""",
    )
)


def commands_in(text: bytes, joined: bool = True) -> list[bytes]:
    """One for each line that is neither blank nor a comment, `joined` with its continuations."""
    return [_on_one_line(it) if b"\n" in it else it for it in _as_written(text, joined)]


def count_commands(text: bytes, joined: bool = True) -> int:
    return len(_as_written(text, joined))


def whole_size(text: bytes) -> int:
    """Where the last command that has ended does so."""
    return _whole_until(text, 0, text.rfind(b"\n") + 1)


def cut_into_blocks(text: bytes, joined: bool = True) -> tuple[list[bytes], bytes]:
    """Runs of whole commands, and the unfinished one that follows them."""
    blocks, start, last = [], 0, text.rfind(b"\n")
    size = _BLOCK_BYTES
    while start <= last:
        line_end = text.index(b"\n", min(start + size, last)) + 1
        end = _whole_until(text, start, line_end) if joined else line_end
        if end > start:
            blocks.append(text[start:end])
            start, size = end, _BLOCK_BYTES
        elif line_end > last:
            break
        else:
            size *= 2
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
            if end == len(text) and token[0] == b"'":
                break  # the next write may close it
            is_bare = token[0] == b"\r" or token["comment"]
            if is_bare and _LONE_CR.search(text, token.start(), token.end() + 1):
                raise refusal(start, "ends with CR alone; convert the line ends to LF")
    for start, end in _lines_with(_SPOILT_CONTINUATION, text):
        if not any(token["comment"] for token in _TOKENS.finditer(text, start, end)):
            cause = "has a blank after its last `\\`; remove that, or write ' ' if it is meant"
            raise refusal(start, cause)
    if (at := min(_openings(text), default=-1)) >= 0:
        cause = "begins a command of several lines; write it on one line, or put it in a script"
        raise refusal(at, cause)
    if len(text) > MAX_COMMAND_BYTES:
        for command in (it for it in _split(text, True) if len(it) > MAX_COMMAND_BYTES):
            number = _NUMBER.match(command)
            if len(command) - (number.end() if number else 0) > MAX_COMMAND_BYTES:
                cause = f"is longer than {MAX_COMMAND_BYTES} bytes; put the command in a script"
                raise refusal(text.index(command), cause, errno.E2BIG)


def _split(text: bytes, joined: bool) -> list[bytes]:
    return _COMMAND.findall(text) if joined and _MAY_GO_ON.search(text) else text.split(b"\n")


def _as_written(text: bytes, joined: bool) -> list[bytes]:
    # Lists joined by `cat` may have a byte order mark at any line's start.
    lines = (line.removeprefix(BYTE_ORDER_MARK).rstrip(b"\r") for line in _split(text, joined))
    return [line for line in lines if line.lstrip()[:1] not in b"#"]


def _whole_until(text: bytes, start: int, line_end: int) -> int:
    whole = _MAY_GO_ON.search(text, start, line_end) and _WHOLE_COMMANDS.match(
        text, start, line_end
    )
    return whole.end() if whole else line_end


def _on_one_line(command: bytes) -> bytes:
    if b"#" not in command and b"\n" not in (line := _CONTINUATION.sub(b"", command)):
        return line
    return _TOKENS.sub(
        lambda it: it["operator"] + b" " if it["operator"] else _CONTINUATION.sub(b"", it[0]),
        command,
    )


def _openings(text: bytes) -> Iterator[int]:
    """The ends of their lines. What is quoted or in a comment is none."""
    for found in (it for pattern in _OPENINGS for it in pattern.finditer(text)):
        end = found.end() - 1
        before = _TOKENS.finditer(text, text.rfind(b"\n", 0, end) + 1, end)
        token = next(it for it in before if it.end() > found.start())
        if token[0][:1] not in b"'\"\\#$":
            yield end


def _lines_with(pattern: re.Pattern[bytes], text: bytes) -> Iterator[tuple[int, int]]:
    at = 0
    while found := pattern.search(text, at):
        at = text.find(b"\n", found.start()) + 1 or len(text) + 1
        yield text.rfind(b"\n", 0, found.start()) + 1, at - 1
