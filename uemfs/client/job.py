"""One job, as a Python object."""

from __future__ import annotations

import errno
import os
import time

from uemfs.client.caller import is_within, own_caller_command
from uemfs.client.ctl_filter import CtlFilter, in_threads
from uemfs.client.files import OpenClone, SessionFile, UnconfirmedWrite
from uemfs.client.text import Word, command, join, parse_info

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Generator, Iterable, Iterator, Sequence
    from typing import Any, Literal, Self

    from uemfs.client.ctl_filter import StartServer
    from uemfs.client.files import Interrupted
    from uemfs.client.session import Session

    Stream = Literal["stdout", "stderr", "events", "results", "details", "failed"]


class Job:
    """Get one from a `Cluster`. Its methods may be called from any thread."""

    def __init__(self, session: Session, job_id: str) -> None:
        self.id = job_id
        self._session = session
        self._handle: OpenClone | None = None
        self._start_export: StartServer = in_threads
        self._preamble = b""

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ctl(self, *words: Word) -> None:
        """Send one command, such as `ctl("env", "A=1")`."""
        send(self, command(*words))

    def exec(self, *argv: Word) -> None:
        """Start the program. Raises OSError if it cannot start."""
        start(self, argv)

    def feed(self, data: bytes | Iterable[bytes], *, end: bool = True) -> None:
        """Write to its standard input, and with `end` end that. EPIPE if it reads no more."""
        self._write("stdin", data, end)

    def run_tasks(self, text: bytes | Iterable[bytes], *, end: bool = True) -> None:
        """Add to its task list, one shell command a line, and with `end` end that."""
        if self._preamble:
            send(self, b"")
        self._write("tasks", text, end)

    def stream(
        self, name: Stream = "stdout", *, follow: bool = True, task: int | None = None
    ) -> Iterator[bytes]:
        """Its output from the first byte, as it comes; without `follow`, what there is now."""
        directory = "" if task is None else f"task/{task}/"
        path = self._path(directory + (name if follow else f"log/{name}"))
        with self._session.open(path, os.O_RDONLY, insist=True) as file:
            yield from file.chunks(limit=None if follow else file.size())

    def stdout(self) -> bytes:
        """All of its output, once that has ended."""
        return b"".join(self.stream("stdout"))

    def stderr(self) -> bytes:
        return b"".join(self.stream("stderr"))

    def wait(self, timeout_s: float | None = None) -> int:
        """Its exit status, once it has ended. TimeoutError leaves it running."""
        late = None if timeout_s is None else after(timeout_s)
        try:
            return self._wait(late)
        except InterruptedError:
            raise OSError(
                errno.ETIMEDOUT, f"job {self.id} has not ended after {timeout_s:g} s"
            ) from None

    def __await__(self) -> Generator[Any, None, int]:
        """As `wait`. Cancelling that leaves it running."""
        from uemfs.client.awaiting import in_thread  # asyncio is slow to import

        return in_thread(self._wait).__await__()

    def info(self) -> dict[str, str]:
        return parse_info(self._session.read_file(self._path("info")))

    def kill(self) -> None:
        """TERM, then KILL after the grace time. Its output and status stay."""
        self.ctl("kill")

    def set(self, *terms: str) -> None:
        """Change terms, as in `set("time=+1h", "mem=8G")`. Once it runs, those and `num` can."""
        self.ctl("set", *terms)

    def stop(self) -> None:
        """Keep it from starting, or suspend it if it runs."""
        self.ctl("stop")

    def start(self) -> None:
        """Let it go on after `stop`."""
        self.ctl("start")

    def requeue(self, *terms: str, failed: bool = False) -> None:
        """Run it again, with those terms changed. With `failed`, only the tasks that failed."""
        self.ctl("requeue", *["failed"] * failed, *terms)

    def migrate(self, *terms: str) -> None:
        """Have it move to other nodes that satisfy the terms. This does not wait for the move."""
        self.ctl("migrate", *terms)

    def detach(self) -> None:
        """Let a held job outlive this program."""
        self.ctl("detach")
        self.close()

    def release(self) -> None:
        """Kill it if it runs, and delete its directory and output."""
        self.ctl("release")
        self.close()

    def close(self) -> None:
        """Close its handle, which kills and releases a held job and leaves any other alone."""
        handle, self._handle = self._handle, None
        if handle:
            handle.close()

    def _wait(self, until: Interrupted) -> int:
        path = self._path("wait")
        return int(self._session.repeat(lambda root: root.read_once(path, until), until, True))

    def _write(self, name: str, data: bytes | Iterable[bytes], end: bool) -> None:
        flags = os.O_WRONLY if end else os.O_WRONLY | os.O_APPEND
        with self._session.open(self._path(name), flags, insist=True) as file:
            for chunk in [data] if isinstance(data, bytes) else data:
                file.write_all(chunk)

    def _path(self, name: str) -> str:
        return f"proc/{self.id}/{name}"


def hold(session: Session, directory: str, terms: str, lasting: bool = False) -> Job:
    """A new held job from `cloud`, `wait` or `queue`, which will start as this process would.

    Its home is the session's server, unless it may be detached and so needs a lasting one.
    """
    preamble, flags = own_caller_command(), os.O_RDWR if lasting else os.O_RDWR | os.O_APPEND
    handle = OpenClone(session, join(directory, terms, "clone"), flags)
    job = Job(session, handle.job_id)
    job._handle, job._preamble = handle, preamble
    return job


def close_ended(job: Job) -> None:
    """Close an ended job at once. Its home is our server, which releases it before later calls."""
    if job._handle:
        job._handle.abandon()


def send(job: Job, lines: bytes, interrupted: Interrupted = None) -> None:
    def write(file: SessionFile, data: bytes) -> None:
        start = job._start_export
        CtlFilter(job._session, lambda it: file.write_all(it, interrupted), start).write(data)

    if job._handle:
        write(job._handle, job._preamble + lines)
        job._preamble = b""
        return
    with job._session.open(job._path("ctl"), os.O_WRONLY, interrupted) as file:
        write(file, lines)


def start(
    job: Job,
    argv: Sequence[Word],
    settings: Iterable[Sequence[Word]] = (),
    then: bytes = b"",
    verb: str = "exec",
) -> None:
    """Send the settings and the command in one write, and see that they arrive.

    The lines `then` follow in that write, and must be safe to repeat.
    """
    lines = start_lines(argv, settings, verb) + then
    while lines:
        try:
            return send(job, lines)
        except UnconfirmedWrite:
            if job.info().get("command"):
                lines = then
    return None


def start_lines(
    argv: Sequence[Word], settings: Iterable[Sequence[Word]], verb: str = "exec"
) -> bytes:
    if isinstance(argv, str):
        raise TypeError(f"give the command as a list of words, such as ['sh', '-c', {argv!r}]")
    return b"".join(command(*words) for words in (*settings, (verb, *argv)))


def with_files(
    argv: Sequence[Word], terms: str, export: Sequence[Word], stage: Sequence[Word]
) -> tuple[str, list[Sequence[Word]]]:
    """The settings for those paths, and terms that also fit the program, if that is staged."""
    if isinstance(export, str) or isinstance(stage, str):
        raise TypeError("give the paths to export or stage as a list")
    settings: list[Sequence[Word]] = [("export", path) for path in export]
    if stage:
        from uemfs.export.caller.programs import terms_for

        settings.append(("stage", *stage))
        program = os.path.abspath(argv[0]) if argv and "/" in os.fspath(argv[0]) else ""
        if is_within(program, (os.path.abspath(it) for it in stage)):
            terms = join(terms, terms_for(program))
    return terms, settings


def feed_until_closed(job: Job, data: bytes | Iterable[bytes]) -> None:
    """Feed it to a program that need not read it all."""
    try:
        job.feed(data)
    except OSError as error:
        if error.errno != errno.EPIPE:
            raise


def notable_reason(info: dict[str, str]) -> str:
    """A job's reason, unless that only repeats its exit status."""
    reason = info.get("reason", "")
    return "" if reason == f"exited with status {info.get('exit')}" else reason


def after(seconds: float) -> Interrupted:
    """A test for whether that much time has passed."""
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


def shortfall(session: Session, terms: str) -> str:
    """Why the known nodes could never satisfy the terms, or "" if they could."""
    try:
        session.stat(join("cloud", terms))
    except FileNotFoundError:
        return why_waiting(session, terms)
    return ""


def why_waiting(session: Session, terms: str) -> str:
    """The last line of `why`, which says how many nodes satisfy the terms."""
    why = session.read_file(join("wait", terms, "why")).decode(errors="replace")
    return why.strip().rpartition("\n")[2]
