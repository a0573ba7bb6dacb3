"""Parsers for the arguments of job verbs. Bad ones raise ValueError."""

import errno
from collections.abc import Callable, Iterable

from uemfs.model import limits
from uemfs.model.commands import MAX_PATH_BYTES, Command
from uemfs.model.events import Variables
from uemfs.model.signals import parse_signal, parse_warning
from uemfs.model.units import parse_count, parse_time_limit

MAX_ENVIRONMENT_BYTES = 2 << 20
DEFAULT_WINDOW = 24, 80

_SIGNAL_VERBS = {"stop": "STOP", "start": "CONT"}


def path(command: Command) -> bytes:
    if not 0 < len(command.arguments[0]) <= MAX_PATH_BYTES:
        raise ValueError(f"a path must have from 1 to {MAX_PATH_BYTES} bytes")
    return command.arguments[0]


def count(least: int, most: int) -> Callable[[Command], int]:
    def parse(command: Command) -> int:
        if (number := parse_count(command.words[0], least)) > most:
            raise ValueError(f"it may be {most} at most")
        return number

    return parse


def time_limit(command: Command) -> float:
    return parse_time_limit(command.words[0])


def window(command: Command) -> tuple[int, int]:
    sizes = [parse_count(word, least=1) for word in command.words] or DEFAULT_WINDOW
    if len(sizes) != 2 or max(sizes) > 65535:
        raise ValueError("give both rows and columns, as in `pty 24 80`, or neither")
    return sizes[0], sizes[1]


def signal_number(command: Command) -> int:
    """What `stop`, `start` or `signal NAME` sends. NAME is like TERM, sigterm, -TERM or 15."""
    return parse_signal(_SIGNAL_VERBS.get(command.verb) or command.words[0])


def warning(command: Command) -> tuple[int, float]:
    return parse_warning(command.words[0])


def retry_cause(command: Command) -> str:
    if command.words[0].lower() != "timeout":
        raise ValueError("it takes only `timeout`; `retry` covers failures and losses anyway")
    return "timeout"


def variables(words: Iterable[bytes], earlier: Variables | None = None) -> Variables:
    """From NAME=VALUE words. Together with the earlier ones, they must fit an environment."""
    added = {}
    for key, equals, value in (word.partition(b"=") for word in words):
        if not key or not equals:
            raise ValueError(f"{(key + equals).decode(errors='replace')[:40]!r} is not NAME=VALUE")
        added[key] = value
    limits.parse(added.get(limits.VARIABLE.encode(), b"").decode(errors="replace"))
    together = earlier | added if earlier else added
    if sum(len(key) + len(value) for key, value in together.items()) > MAX_ENVIRONMENT_BYTES:
        raise OSError(errno.E2BIG, f"an environment may have {MAX_ENVIRONMENT_BYTES >> 20} MiB")
    return added
