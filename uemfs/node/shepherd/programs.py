"""Finding a program as a shell does, and saying what is wrong with one that does not run.

Any of it may block. No file is read for a user's program that succeeds.
"""

import errno
import os
import stat
import struct

from .system import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Spawn = Callable[[str, tuple[str, ...]], int]

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
# What a shell, `env` or Python ends with when it stumbles over the first line of a script.
SUSPECT_STATUSES = (1, 2, 126, 127)

_BLOCK_SIGINT = "-Xuemfs-block-sigint"  # uemfs/interpreter.py says why
_HEAD_BYTES = 1 << 12
_NO_TEXT = b"\0"  # the head of what cannot be read
_ELF = b"\x7fELF"
_PT_INTERP = 3
_UTF8_MARK = b"\xef\xbb\xbf"
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh", "csh", "tcsh")
_SCRIPT_OPTIONS = frozenset(("-c", "-ec", "-lc", "-xc"))
_BEFORE_PROGRAM = ("exec", "env", "time", "nice", "nohup", "if", "then", "else", "do", "!", "{")
_SEPARATORS = str.maketrans(";&|()`", "\n" * 6, "'\"")
_MAX_COMMANDS = 16
_MAX_SHOWN_CHARS = 400  # of a path, so that a report is one atomic write to a pipe
_CRLF = "it has CRLF line ends, as on Windows; `dos2unix` or `sed -i 's/\\r$//'` mends it"


def find(name: str, search_path: str) -> str:
    if "/" in name:
        os.stat(name)
        return name
    unrunnable = ""
    for directory in search_path.split(":"):
        path = f"{directory or '.'}/{name}"
        if os.access(path, os.F_OK) and not stat.S_ISDIR(os.stat(path).st_mode):
            if os.access(path, os.X_OK):
                return path
            unrunnable = unrunnable or path
    if not unrunnable:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    return unrunnable


def start(program: str, argv: tuple[str, ...], search_path: str, spawn: "Spawn") -> int:
    """A text with no `#!` goes to a shell, as it does when a shell or `execvp` starts it."""
    try:
        return spawn(program, argv)
    except OSError as error:
        head = _head(program) if error.errno == errno.ENOEXEC else _NO_TEXT
        if not _is_text(head) or _fault_of_text(head) or head.startswith(b"#!"):
            raise
    try:
        shell = find("bash", f"{search_path}:{DEFAULT_PATH}")
    except OSError:
        shell = "/bin/sh"
    return spawn(shell, (shell, "--", program, *argv[1:]))


def blocked_signals(program: str, argv: tuple[str, ...]) -> tuple[int, ...]:
    """None, unless a Python of ours asks. A wrapper script would never unblock the signal."""
    is_asked = argv[1:2] == (_BLOCK_SIGINT,) and _head(program).startswith(_ELF)
    return (signal.SIGINT,) if is_asked else ()


def why_refused(program: str, number: int) -> str:
    """Why the kernel gave this error for a file that exists. Empty if the error says it all."""
    if number == errno.EACCES and (cause := _fault_of_mode(program)):
        return cause
    if number not in (errno.ENOENT, errno.ENOTDIR, errno.ENOEXEC, errno.EACCES):
        return ""
    head = _head(program)
    if number != errno.EACCES and (cause := _fault_of_text(head) or _fault_of_interpreter(head)):
        return cause
    if number == errno.ENOEXEC:
        return "it is neither a binary for this machine nor a script led by #!"
    if number == errno.EACCES:  # or it is on a `noexec` mount
        return _fault_of_interpreter(head)
    return "the interpreter that it names, or one that that needs, is missing"


def why_failed(argv: tuple[str, ...], search_path: str, directory: str = "") -> str:
    """For a command that began and failed: a script in it that cannot have worked, if any."""
    commands = [[*argv]]
    for words in commands:
        while words and (words[0] in _BEFORE_PROGRAM or "=" in words[0]):
            del words[0]
        is_read = bool(words) and os.path.basename(words[0]) in _SHELLS
        operands = [it for it in words[1:] if not it.startswith("-")] if is_read else words
        if not operands:
            continue
        name = operands[0]
        if is_read and not _SCRIPT_OPTIONS.isdisjoint(words):
            lines = name.translate(_SEPARATORS).split("\n")
            commands += [*filter(None, map(str.split, lines))][: _MAX_COMMANDS - len(commands)]
            continue
        try:
            is_path = is_read or "/" in name
            head = _head(os.path.join(directory, name) if is_path else find(name, search_path))
        except (OSError, ValueError):
            continue
        if cause := _fault_of_text(head) or ("" if is_read else _fault_of_interpreter(head)):
            return f"cannot run {shown(name)}: {cause}"
    return ""


def shown(path: str) -> str:
    return repr(path)[:_MAX_SHOWN_CHARS]


def _fault_of_mode(path: str) -> str:
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return ""
    if stat.S_ISDIR(mode):
        return "it is a directory"
    if stat.S_ISREG(mode) and not mode & stat.S_IXUSR:
        return "it is not executable; `chmod +x` makes it so"
    return ""


def _fault_of_text(head: bytes) -> str:
    if head.startswith(_UTF16_MARKS):
        return "it is saved as UTF-16; save it as UTF-8, or convert it with `dos2unix`"
    if not _is_text(head):
        return ""
    if head.startswith(_UTF8_MARK):
        return "it begins with a byte-order mark (BOM); `dos2unix` removes that"
    line, has_newline, _ = head.partition(b"\n")
    if not has_newline and b"\r" in line:
        return "it has CR alone for line ends; `mac2unix` mends it"
    # An interpreter that is given the CR as an option, or by `env -S`, may well ignore it.
    is_harmless = b"perl " in line or b"env -S" in line
    return _CRLF if line.endswith(b"\r") and not is_harmless else ""


def _fault_of_interpreter(head: bytes) -> str:
    if head.startswith(_ELF):
        kind, named = "loader", _loader(head)
    else:
        words = head[2:].partition(b"\n")[0].split() if head.startswith(b"#!") else []
        kind, named = "interpreter", words[0] if words else b""
    if not (path := os.fsdecode(named.partition(b"\0")[0])):
        return ""
    if not os.access(path, os.F_OK):
        return f"the {kind} that it names is missing: {shown(path)}"
    if not os.access(path, os.X_OK) or os.path.isdir(path):
        return f"the {kind} that it names is not executable: {shown(path)}"
    return ""


def _loader(head: bytes) -> bytes:
    """The path in an ELF file's PT_INTERP segment, if that lies within the head."""
    order = ">" if head[5:6] == b"\2" else "<"
    table, entry = ("32xQ14xHH", "I4xQ") if head[4:5] == b"\2" else ("28xI10xHH", "II")
    try:
        start, size, count = struct.unpack_from(order + table, head)
        places = (start + number * size for number in range(count))
        entries = (struct.unpack_from(order + entry, head, it) for it in places)
        return next((head[at:] for kind, at in entries if kind == _PT_INTERP), b"")
    except (struct.error, OverflowError):
        return b""


def _is_text(head: bytes) -> bool:
    return not head.startswith(_ELF) and b"\0" not in head.partition(b"\n")[0]


def _head(path: str) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return file.read(_HEAD_BYTES)
    except OSError:
        pass
    return _NO_TEXT
