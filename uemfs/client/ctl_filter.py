"""Finding `export` and `stage` in what is written to a ctl.

These two are for the client, which has the files. It starts an export server, and sends `borrow`
with the export's name in their place. Only then is `uemfs.export` loaded.
"""

from __future__ import annotations

import os

from uemfs.client.caller import own_directory
from uemfs.client.text import command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeAlias

    from uemfs.client.session import Session
    from uemfs.export.caller.process import ExportServerProcess
    from uemfs.export.caller.server import ExportServer

    # It takes the verb and its paths.
    StartServer: TypeAlias = Callable[
        [Session, str, Sequence[str]], ExportServer | ExportServerProcess
    ]

MAKING_JOBS = "clone", ".submit", ".run"  # the files that take a `caller` line

_VERBS = b"export", b"stage"
_DECORATION = b"\xef\xbb\xbf \t[\"'"
_LOOK_BYTES = 64
_MAX_LINE_BYTES = 2 << 20  # these two are the server's, which is left to refuse what is longer
_MAX_UNTERMINATED_BYTES = 1024


def takes_commands(path: str) -> bool:
    return path.rpartition("/")[2].lower() in ("ctl", *MAKING_JOBS)


def in_threads(session: Session, verb: str, words: Sequence[str]) -> ExportServer:
    """The files are served for no longer than `session` lasts."""
    from uemfs.export.caller.server import ExportServer

    server = ExportServer(session, verb, _here(), words)
    server.start()
    return server


def in_own_process(session: Session, verb: str, words: Sequence[str]) -> ExportServerProcess:
    """They are served after this program has exited."""
    from uemfs.export.caller.process import ExportServerProcess

    return ExportServerProcess(session, verb, words, _here(), outlives_us=True)


def _here() -> str:
    return own_directory() or os.path.expanduser("~")


class CtlFilter:
    """What is written to one open ctl, cut anywhere. All other lines pass as they come."""

    def __init__(
        self, session: Session, send: Callable[[bytes], object], start: StartServer
    ) -> None:
        self._session, self._send, self._start = session, send, start
        self._held = b""  # the start of a line that may be ours
        self._is_in_line = False  # of another command
        self._writes = 0

    def write(self, data: bytes) -> None:
        self._writes += 1
        *lines, rest = (self._held + data).split(b"\n")
        self._held, was_in_line = b"", self._is_in_line
        passing: list[bytes] = []
        self._is_in_line = bool(rest) or (was_in_line and not lines)  # if a command fails
        for line in lines:
            if not was_in_line and _start_of(line).startswith(_VERBS):
                if passing:
                    self._send(b"".join(passing))
                passing = []
                self._run(line, b"\n")
            else:
                passing += line, b"\n"
            was_in_line = False
        start = _start_of(rest)
        may_be_ours = start.startswith(_VERBS) or any(verb.startswith(start) for verb in _VERBS)
        is_held = may_be_ours and not was_in_line and len(rest) <= _MAX_LINE_BYTES
        if data := b"".join(passing) + (b"" if is_held else rest):
            self._send(data)
        if is_held:
            self._held, self._is_in_line = rest, False

    def finish(self) -> None:
        """Before the close, at which a last line with no newline runs if it was the only write."""
        line, self._held = self._held, b""
        if line and self._writes == 1 and len(line) < _MAX_UNTERMINATED_BYTES:
            self._run(line, b"")
        elif line:
            self._send(line)

    def _run(self, line: bytes, end: bytes) -> None:
        from uemfs.model.commands import parse_line

        try:
            parsed = parse_line(line)
        except OSError:
            parsed = None
        verb, paths = (parsed.verb, parsed.arguments) if parsed else ("", ())
        if not ((verb == "export" and len(paths) == 1) or (verb == "stage" and paths)):
            self._send(line + end)  # the daemon says what is wrong with it
            return
        server = self._start(self._session, verb, list(map(os.fsdecode, paths)))
        try:
            self._send(command("borrow", server.name))
        finally:
            server.withdraw()


def _start_of(line: bytes) -> bytes:
    return line[:_LOOK_BYTES].lstrip(_DECORATION).lower()
