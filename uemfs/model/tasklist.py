"""The text of a task list."""

import errno

MAX_COMMAND_BYTES = (1 << 17) - 1  # the longest argument that Linux passes to a shell
MAX_LIST_BYTES = 1 << 30
BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_BLOCK_BYTES = 1 << 15


def commands_in(text: bytes) -> list[bytes]:
    """One for each line that is neither blank nor a comment."""
    # Lists joined by `cat` may have a byte order mark at any line's start.
    lines = (line.removeprefix(BYTE_ORDER_MARK).rstrip(b"\r") for line in text.split(b"\n"))
    return [line for line in lines if line.lstrip()[:1] not in b"#"]


def cut_into_blocks(text: bytes) -> tuple[list[bytes], bytes]:
    """Runs of whole lines, and what follows the last newline."""
    blocks, start, last = [], 0, text.rfind(b"\n")
    while start <= last:
        end = text.index(b"\n", min(start + _BLOCK_BYTES, last)) + 1
        blocks.append(text[start:end])
        start = end
    return blocks, text[start:]


def check(text: bytes, lines_before: int) -> None:
    """Refuse text that holds a line which no shell could be given."""
    if (at := text.find(b"\0")) >= 0:
        number = lines_before + text.count(b"\n", 0, at) + 1
        raise OSError(
            errno.EINVAL,
            f"line {number} of the task list holds a NUL byte; save the list as UTF-8, not UTF-16",
        )
    if len(text) <= MAX_COMMAND_BYTES:
        return
    for number, line in enumerate(text.split(b"\n"), lines_before + 1):
        if len(line) > MAX_COMMAND_BYTES:
            raise OSError(
                errno.E2BIG,
                f"line {number} of the task list is longer than {MAX_COMMAND_BYTES} bytes;"
                " put the command in a script",
            )
