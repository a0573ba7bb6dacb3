"""The language of `ctl` files: its verbs, and how a line becomes a command."""

import difflib
import errno
import json
import re
import signal
from typing import Literal, NamedTuple

MAX_LINE_BYTES = 2 << 20

Target = Literal["job", "node", "server", "policy"]
_CTLS = {"job": "proc/ID/ctl", "node": "nodes/NAME/ctl", "server": "ctl", "policy": "policy/ctl"}


class Verb(NamedTuple):
    targets: tuple[Target, ...]
    usage: str = ""  # `[X]` is optional and `X...` repeats; the arity is read from this


VERBS = {
    "exec": Verb(("job",), "PROGRAM [ARG...]"),
    "sh": Verb(("job",), "LINE..."),
    "caller": Verb(("job",), "DIR UMASK [K=V...]"),
    "dir": Verb(("job",), "PATH"),
    "env": Verb(("job",), "K=V..."),
    "stdin": Verb(("job",), "PATH"),
    "stdout": Verb(("job",), "PATH"),
    "stderr": Verb(("job",), "PATH"),
    "procs": Verb(("job",), "N"),
    "threads": Verb(("job",), "N"),
    "retry": Verb(("job",), "N"),
    "tasktime": Verb(("job",), "DURATION"),
    "failfast": Verb(("job",)),
    "label": Verb(("job",)),
    "transient": Verb(("job",)),
    "pty": Verb(("job",), "[ROWS] [COLUMNS]"),
    "mpi": Verb(("job",)),
    "malleable": Verb(("job",)),
    "export": Verb(("job",), "PATH"),
    "stage": Verb(("job",), "PATH..."),
    "borrow": Verb(("job",), "LOAN"),
    "boot": Verb(("job",), "IMAGE_OR_XML [K=V...]"),
    "splice": Verb(("job",), "JOB FROM_FD TO_FD"),
    "progress": Verb(("job",), "FRACTION"),
    "figure": Verb(("job",), "K=V..."),
    "signal": Verb(("job",), "NAME"),
    "kill": Verb(("job",)),
    "stop": Verb(("job",)),
    "start": Verb(("job",)),
    "eof": Verb(("job",)),
    "detach": Verb(("job",)),
    "hold": Verb(("job",)),
    "release": Verb(("job",)),
    "tag": Verb(("job", "server"), "K=V..."),
    "untag": Verb(("job", "server"), "K..."),
    "drain": Verb(("node",), "[REASON...]"),
    "resume": Verb(("node",)),
    "reserve": Verb(("node",), "USER FROM TO"),
    "unreserve": Verb(("node",), "USER"),
    "maxjobs": Verb(("node",), "N|off"),
    "view": Verb(("server",), "NAME KEY..."),
    "unview": Verb(("server",), "NAME"),
    "forget": Verb(("server",), "SERVER"),
    "halt": Verb(("server",)),
    "place": Verb(("policy",), "NAME"),
    "discipline": Verb(("policy",), "NAME"),
    "set": Verb(("policy",), "K=V..."),
    "tune": Verb(("policy",), "METRIC|off [BOUND...]"),
    "rollback": Verb(("policy",)),
}

_WORD = re.compile(rb"""(?>[^\s'"\\]++|'[^']*+'|"(?>[^"\\]++|\\.)*+"|\\.)++""", re.DOTALL)
_QUOTING = re.compile(rb"""'([^']*+)'|"((?>[^"\\]++|\\.)*+)"|\\(.)""", re.DOTALL)
_ESCAPED_IN_QUOTES = re.compile(rb"""\\([$`"\\])""")
_BLANKS = re.compile(rb"\s*")
_SIGNALS = {"stop": signal.SIGSTOP, "start": signal.SIGCONT}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Command(NamedTuple):
    """Arguments are bytes, as those of a process are."""

    verb: str
    arguments: tuple[bytes, ...] = ()

    @property
    def words(self) -> list[str]:
        return [word.decode(errors="backslashreplace") for word in self.arguments]

    def is_for(self, *targets: Target) -> bool:
        return self.verb in VERBS and any(target in VERBS[self.verb].targets for target in targets)

    def check(self, *targets: Target) -> None:
        """Raise EINVAL unless one of `targets` knows the verb and the arguments fit it."""
        if not self.is_for(*targets):
            raise OSError(errno.EINVAL, _unknown(self.verb, targets))
        usage = VERBS[self.verb].usage
        least = sum(not part.startswith("[") for part in usage.split())
        count = len(self.arguments)
        if count < least or (count > len(usage.split()) and "..." not in usage):
            raise OSError(errno.EINVAL, f"usage: {self.verb} {usage}".rstrip())


def parse_line(line: bytes) -> Command | None:
    """The command on one line, or None for a blank line or a comment. Raises EINVAL."""
    line = line.removeprefix(_BYTE_ORDER_MARK).removesuffix(b"\r").lstrip()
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


def signal_of(command: Command) -> int:
    """What `signal NAME`, `stop` or `start` sends."""
    return _SIGNALS.get(command.verb) or _signal_number(command.words[0])


def _signal_number(name: str) -> int:
    """From `TERM`, `sigterm`, `-TERM` or `15`. Raises EINVAL."""
    bare = name.upper().removeprefix("-").removeprefix("SIG")
    if bare.isascii() and bare.isdigit() and len(bare) < 3 and 0 < int(bare) <= signal.SIGRTMAX:
        return int(bare)
    if f"SIG{bare}" in signal.Signals.__members__:
        return signal.Signals[f"SIG{bare}"].value
    raise OSError(errno.EINVAL, f"there is no signal {name[:40]!r}; name one like TERM or USR1")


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


def _unknown(verb: str, targets: tuple[Target, ...]) -> str:
    if verb in VERBS:
        owners = VERBS[verb].targets
        return (
            f"{verb!r} is for the ctl of a {' or '.join(owners)}, not for this one;"
            f" write it to {' or '.join(_CTLS[it] for it in owners)}"
        )
    verb = verb[:40]
    known = [name for name, it in VERBS.items() if set(it.targets) & set(targets)]
    program = " A program is started with `exec PROGRAM ARG...`" if "job" in targets else ""
    for guess in difflib.get_close_matches(verb, known, 1):
        return f"unknown verb {verb!r}; did you mean {guess!r}?{program}"
    return f"unknown verb {verb!r}; this ctl knows {', '.join(known)}.{program}"
