"""One member of a stage: its shell, and the threads that join its inputs and send its output."""

import os
import resource
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from uemfs.model.placeholders import filled
from uemfs.node.shepherd.engine.shell import Shell
from uemfs.node.shepherd.programs import DEFAULT_PATH, SUSPECT_STATUSES, why_failed
from uemfs.node.shepherd.system import SIGNALLED
from uemfs.push import joining, sending
from uemfs.push.plan import FAN_IN, HASH, PipelinePlan, StageMember
from uemfs.push.records import Format, RecordError
from uemfs.push.spec import PipelineSpec, bytes_of

LAST_OUTPUT_S = 2.0  # for what a failed member wrote to pass through the stages after it
NOT_RUNNABLE = 126
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

_OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # the job's, before a rank raises it


def catch_signals(numbers: tuple[int, ...]) -> list[int]:
    """They are meant for the stages, but reach every process. Returns a list that records them."""
    caught: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, _: caught.append(number))
    return caught


def complain(message: str) -> None:
    shown = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in message)
    os.write(2, f"uem push: {shown}\n".encode())


class Descriptors(NamedTuple):
    """A member's ends of its links."""

    sources: list[int]
    targets: list[int]
    back_links: list[int]


class StageRunner:
    """It has a process to itself, which ends when `run` returns or passing its records on fails."""

    def __init__(
        self,
        spec: PipelineSpec,
        plan: PipelinePlan,
        format: Format,
        member: StageMember,
        ends: Descriptors,
    ) -> None:
        self._spec, self._plan, self._format, self._member = spec, plan, format, member
        self._stage = plan.stages[member.stage]
        self._ends = ends
        self._is_cut_off = False

    def run(self) -> int:
        """The status that the pipeline should have on this member's account."""
        sources, targets, _ = self._ends
        merges = bool(self._format.merge) and self._stage.operator == FAN_IN
        joins = merges or len(sources) > 1
        stdin, sink = os.pipe() if joins else (sources[0] if sources else os.dup(0), -1)
        source, stdout = os.pipe() if targets else (-1, os.dup(1))
        caught = catch_signals(PASSED_ON)
        try:
            shell = self._spawn(stdin, stdout)
        except OSError as error:
            self._report(f"cannot start: {error.strerror}")
            return NOT_RUNNABLE
        for number in caught:  # which it was too late to get
            os.kill(shell, number)
        if joins:
            self._in_thread(lambda: self._join(sources, sink, merges))
        sender = self._in_thread(lambda: self._send(source, targets)) if targets else None
        code = os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
        status = 0 if self._is_cut_off and not caught else code if code >= 0 else SIGNALLED - code
        if status and not caught:
            self._report(_ending(status, self._stage.command))
        if sender:
            sender.join(LAST_OUTPUT_S if status else None)
        return status

    def _spawn(self, stdin: int, stdout: int) -> int:
        own = {"rank": str(self._member.number), "size": str(self._stage.width)}
        environment = dict(os.environ) | {f"UEM_{key.upper()}": it for key, it in own.items()}
        facts = {key: environment[f"UEM_{key.upper()}"] for key in ("rank", "size", "node", "job")}
        text = filled(self._spec.functions + self._stage.command, facts)
        command = Shell(dict(os.environb)).command(bytes_of(text))
        raised = resource.getrlimit(resource.RLIMIT_NOFILE)
        open_files = max(_OPEN_FILES, stdin + 1, stdout + 1)  # or `posix_spawn` refuses those
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, raised[1]))
        shell = os.posix_spawn(
            command[0],
            [*command, *map(bytes_of, self._spec.arguments)],
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, stdin, 0), (os.POSIX_SPAWN_DUP2, stdout, 1)],
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, raised)
        os.close(stdin)
        os.close(stdout)
        return shell

    def _join(self, sources: list[int], sink: int, merges: bool) -> None:
        # Only after a clean end is the sink closed, so that a fault never looks like one.
        with suppress(BrokenPipeError), open(sink, "wb", closefd=False) as stream:
            (joining.merge if merges else joining.gather)(sources, stream, self._format)
        for descriptor in (sink, *sources):
            os.close(descriptor)

    def _send(self, source: int, targets: list[int]) -> None:
        if len(targets) == 1:
            is_whole = sending.relay(source, targets[0])
        elif self._plan.stages[self._member.stage + 1].operator == HASH:
            is_whole = sending.by_hash(source, targets, self._format, *self._ends.back_links)
        else:
            is_whole = sending.round_robin(source, targets, self._format)
        self._is_cut_off = not is_whole  # before the shell can notice
        os.close(source)

    def _in_thread(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:  # a record module may raise anything
                self._report(described(error, self._spec.records.module))
                os._exit(1)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _report(self, fault: str) -> None:
        complain(f"{self._plan.name_of(self._member)}, on {os.environ['UEM_NODE']}: {fault}")


def described(error: BaseException, module: str) -> str:
    """In one line, with its place if that lies in the record module."""
    import traceback  # slow to import, and only a failure needs it

    if isinstance(error, RecordError):
        return str(error)
    lines = [
        line
        for frame, line in traceback.walk_tb(error.__traceback__)
        if module in (frame.f_code.co_filename, frame.f_globals.get("__name__"))
    ]
    place = f"line {lines[-1]} of {module}: " if lines else ""
    return f"{place}{type(error).__name__}: {error}"


def _ending(status: int, command: str) -> str:
    search_path = os.environ.get("PATH", DEFAULT_PATH)
    if status in SUSPECT_STATUSES and (cause := why_failed(("sh", "-c", command), search_path)):
        return f"exited with status {status}; {cause}"
    if SIGNALLED < status < SIGNALLED + signal.SIGRTMIN:
        return f"exited with status {status} ({signal.strsignal(status - SIGNALLED)})"
    return f"exited with status {status}"
