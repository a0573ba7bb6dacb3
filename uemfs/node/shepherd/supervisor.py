"""A shepherd's life: take the order, become the user, supervise, record the ending."""

import _socket
import errno
import os
import resource
import select
import time

from . import process_tree, record, wire
from .extension import load_extensions
from .link import DaemonConnection
from .memory import OomKills, Score, kills_beneath
from .meter import UNMEASURED, Meter
from .order import Order
from .program import NOT_RUNNABLE, Program, load_engine
from .share import DiskShare
from .streams import InputPipe, OutputPipes
from .system import KILLED, O_PATH, RLIMIT_LOCKS, SIGNALLED, signal, unexpected
from .verdict import INTERRUPTED, Verdict, conclude, status_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TIMED_OUT = 124
_NEVER = float("inf")
_KILL_AGAIN_S = 0.1
_SHORT_GRACE_S = 0.25  # for `tee -i` to write the rest
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
_MAX_SLEEP_S = 86400.0  # poll takes 32 bits of milliseconds
_SHORTAGES = {errno.ENOSPC: "the node's disk is full", errno.ENOMEM: "out of memory"}


def tend(listener: _socket.socket, meter: Meter, score: Score) -> None:
    link = DaemonConnection(listener)
    link.accept()
    messages: list[tuple[Any, ...]] = []
    while not messages:
        messages = link.receive()
        if not link.connection:
            return
    order = Order()
    vars(order).update(messages[0][1])
    recording = os.open(order.record, os.O_WRONLY)
    ending: record.Ending
    try:
        os.pwrite(recording, b"\1", record.BEGUN_AT)
        supervisor = _Supervisor(order, link, meter, score)
    except OSError as error:
        cause = str(error) if error.filename else error.strerror
        cause = _SHORTAGES.get(error.errno or 0, cause)
        reason = f"cannot set up the job: {cause}"
        ending = _failure(NOT_RUNNABLE, reason, error.errno or 0, has_survivors=False)
    except Exception as error:
        reason = f"cannot set up the job: {unexpected(error)}"
        ending = _failure(NOT_RUNNABLE, reason, errno.EIO, has_survivors=True)
    else:
        ending = supervisor.run(messages[1:])
    packed = record.pack_ending(ending)
    try:
        record.write_ending(recording, packed)
    finally:
        link.send(wire.encode(wire.ENDED, packed))


def _failure(
    status: int, reason: str, number: int, has_survivors: bool, sizes: tuple[int, int] = (0, 0)
) -> record.Ending:
    return "failed", status, reason, number, 0.0, 0, *sizes, UNMEASURED, has_survivors


class _Supervisor:
    def __init__(self, order: Order, link: DaemonConnection, meter: Meter, score: Score) -> None:
        self._order = order
        self._link = link
        self._meter = meter
        self._score = score
        os.umask(0o022)
        spools = {
            stream: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            for stream, path in enumerate(order.spools)
            if stream == wire.REPORTS
            or (stream == 0 and order.terminal)
            or (order.paths[stream + 1] is None and stream + 1 not in order.splices)
        }
        if order.credentials:
            for spool in spools.values():
                os.fchown(spool, order.credentials[0], -1)  # which says in whose share it counts
        share = os.open(order.share, O_PATH)
        theirs: dict[int, int] = {wire.SHARE: os.dup(share)} if order.slots else {}
        self._extensions = load_extensions(order, link, self._fail)
        for extension in self._extensions:
            extension.open(theirs)
        entrances = process_tree.make_cgroups(order)
        self._oom_kills = None if order.slots else OomKills(order, order.memory_cgroup)
        engine = load_engine() if order.slots else None
        hard = resource.getrlimit(RLIMIT_LOCKS)[1]
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(RLIMIT_LOCKS, (order.mark, hard))
        if order.scratch:
            from uemfs.export.namespace.mounts import enter

            enter(order)
        if order.credentials:
            uid, gid, groups = order.credentials
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
        os.umask(order.umask)

        # Made as the user, so that the program can open them again as /dev/stdout.
        self._input, self._outputs = (
            InputPipe(None),
            OutputPipes(order, spools, DiskShare(order, share)),
        )
        for extension in self._extensions:
            self._input = extension.take_streams(theirs, self._outputs) or self._input
        if order.paths[0] is None and 0 not in theirs:
            theirs[0], feeding = os.pipe()
            self._input = InputPipe(feeding)
        for stream in spools:
            if stream + 1 not in theirs and stream not in self._outputs.streams:
                pipe, theirs[stream + 1] = os.pipe()
                self._outputs.open(stream, pipe)

        self._child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._starting = True
        self._deferred: list[int] = []  # signals that came before the program did
        self._status: int | None = None  # the program's, once it has ended
        self._verdict: Verdict | None = None  # why it ended, if not by itself
        self._leftovers = ""  # names what outlasted the program for too long
        self._grace_s = order.kill_grace_s  # of those
        self._ending_signal = 0  # the last that was passed on
        self._over = False
        self._is_killing = False
        self._survivors = False
        self._told: object = None
        limit_s = _NEVER if order.time_limit_s is None else order.time_limit_s
        self._deadline = time.monotonic() + limit_s
        self._tell()  # first: a daemon that has heard nothing may try another shepherd
        meter.start()
        if order.is_unlimited:
            score.make_first_victim()
        self._program = Program(order, entrances, theirs, engine)

    def run(self, messages: "list[tuple[Any, ...]]") -> record.Ending:
        try:
            for message in messages:
                self._obey(*message)
            while not self._over:
                self._turn()
                if not self._over:
                    self._tell()
            self._outputs.drain()
            self._check_outputs()
            return self._ending()
        except Exception as error:  # the daemon kills what is left
            reason = f"its shepherd process broke: {unexpected(error)}"
            return _failure(KILLED, reason, 0, has_survivors=True, sizes=self._sizes())

    def _turn(self) -> None:
        link, feeding = self._link, self._input.pipe
        listener = link.listener.fileno()
        connection = link.connection.fileno() if link.connection else -1
        children = self._program.report if self._starting else self._child_ended
        outputs = self._outputs.streams.items()
        flowing = {stream: it.pipe for stream, it in outputs if not (it.ended or it.blocked)}
        poll = select.poll()
        poll.register(children, select.POLLIN)
        # A successor waits until all that the last daemon sent has been obeyed.
        poll.register(
            connection if link.connection else listener,
            select.POLLIN | (select.POLLOUT if link.unsent else 0),
        )
        for pipe in flowing.values():
            poll.register(pipe, select.POLLIN)
        if feeding is not None:
            poll.register(feeding, select.POLLOUT if self._input.pending else 0)
        for extension in self._extensions:
            extension.watch(poll)
        sleep_s = min(max(self._deadline - time.monotonic(), 0), _MAX_SLEEP_S)
        ready = dict(poll.poll(sleep_s * 1000))

        for stream, pipe in flowing.items():
            if pipe in ready:
                self._outputs.on_ready(stream, ready[pipe])
        if feeding in ready:
            self._input.on_ready(ready[feeding])
        if children in ready:
            self._on_started() if self._starting else self._reap()
        if listener in ready:
            link.accept()
            self._told = None
        elif events := ready.get(connection):
            if events & select.POLLOUT:
                link.send()
            if events & ~select.POLLOUT:
                for message in link.receive():
                    self._obey(*message)
        for extension in self._extensions:
            extension.on_turn(ready)
        self._check_outputs()
        if not self._over and time.monotonic() >= self._deadline:
            self._on_deadline()

    def _obey(self, kind: int, *words: "Any") -> None:
        if kind == wire.SIGNAL:
            self._pass_on(*words)
        elif kind == wire.KILL:
            status = SIGNALLED + signal.SIGTERM if self._status == 0 else None
            self._stop(("killed", status, "killed on request", 0))
        elif kind == wire.FAIL:
            self._fail(None, *words)
        elif kind == wire.FEED:
            self._input.feed(*words)
        elif kind == wire.WATCH and (output := self._outputs.streams.get(words[0])):
            output.watched = words[1] if output.watched is None else min(output.watched, words[1])
        elif kind == wire.DROP:
            self._outputs.drop(*words)
        else:
            for extension in self._extensions:
                extension.obey(kind, *words)

    def _pass_on(self, number: int) -> None:
        if number in _ENDING:
            self._ending_signal = number
            if self._status is not None:  # it hits only work that the status does not cover
                self._stop(("failed", status_of(self._status or -number), INTERRUPTED, 0))
        self._signal(number)

    def _fail(self, status: int | None, reason: str, number: int = 0) -> None:
        verdict = "failed", status, reason, number
        self._stop(verdict)
        self._verdict = self._verdict or verdict  # though the program has just ended

    def _check_outputs(self) -> None:
        self._outputs.check()
        if fault := self._outputs.fault:
            self._fail(None, *fault)

    def _tell(self) -> None:
        """Send the status if it has changed, or if output came that the daemon waits for."""
        if self._link.unsent:
            return
        blocked, ended = "", [False] * len(wire.STREAMS)
        for stream, output in self._outputs.streams.items():
            if output.watched is not None and (output.ended or output.size > output.watched):
                output.watched = self._told = None
            if output.blocked and not blocked:
                blocked = wire.STREAMS[stream]
            ended[stream] = output.ended
        for extension in self._extensions:
            blocked = blocked or extension.blocked
        status = (not self._starting, blocked, self._input.taken, self._input.state)
        if status != self._told:
            self._told = status
            self._link.send(wire.encode(wire.STATUS, *status, ended))

    def _on_started(self) -> None:
        self._starting = False
        if self._order.is_unlimited:
            self._score.restore()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGCHLD,))
        if failure := self._program.collect():
            self._verdict = self._verdict or ("failed", *failure)
            self._over = True
        for number in self._deferred:
            self._signal(number)

    def _signal(self, number: int) -> None:
        if self._starting:
            self._deferred.append(number)
        elif not process_tree.signal_all(self._order.cgroup, number) and number == signal.SIGKILL:
            self._over = self._survivors = True  # they run as another user: up to the daemon

    def _stop(self, verdict: Verdict) -> None:
        if self._verdict is None and not (self._over or self._is_killing):
            self._verdict = verdict
            if self._order.slots and not self._starting:  # it must know before its tasks die
                os.killpg(self._program.pid, signal.SIGTERM)
            self._signal(signal.SIGTERM)
            if self._order.terminal:  # an interactive shell ignores TERM
                self._signal(signal.SIGHUP)
            self._signal(signal.SIGCONT)
            grace_s = self._order.kill_grace_s
            grace_s = min(grace_s, _KILL_AGAIN_S) if self._starting else grace_s
            latest = _NEVER if self._status is None else self._deadline
            self._deadline = min(time.monotonic() + grace_s, latest)

    def _on_deadline(self) -> None:
        if self._verdict is None and self._status is None:
            reason = f"it ran past its time limit of {self._order.time_limit_s:g} s"
            self._stop(("timeout", _TIMED_OUT, reason, 0))
        elif self._starting:  # stuck on a path; the daemon clears what that may yet start
            process_tree.signal_all(self._order.cgroup, signal.SIGKILL)
            self._over = self._survivors = True
        else:
            if self._verdict is None and not self._is_killing:
                self._leftovers = process_tree.name_leftovers(self._order.cgroup, self._grace_s)
            self._kill_all()

    def _kill_all(self) -> None:
        self._is_killing = True
        self._signal(signal.SIGKILL)
        self._deadline = time.monotonic() + _KILL_AGAIN_S

    def _reap(self) -> None:
        os.read(self._child_ended, select.PIPE_BUF)
        running = self._status is None
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._program.pid and self._status is None:
                    self._status = os.waitstatus_to_exitcode(child[1])
        except ChildProcessError:
            self._over = True
            return
        # After TERM the others keep the grace that began then.
        if self._status is None or self._verdict or self._is_killing:
            return
        if self._order.slots:  # the engine broke, and no task of its could be reported
            self._kill_all()
            return
        now, number = time.monotonic(), self._ending_signal
        if running:
            self._deadline = now + self._grace_s
        # A shell's background commands ignore Ctrl-C, and nobody wants to wait for those.
        is_ignored = self._status and number and process_tree.all_ignore(self._order.cgroup, number)
        if is_ignored and now + _SHORT_GRACE_S < self._deadline:
            self._grace_s += now + _SHORT_GRACE_S - self._deadline
            self._deadline = now + _SHORT_GRACE_S

    def _out_of_memory(self, status: int) -> str:
        """A task engine tells of its tasks by itself, unless it was the victim."""
        if self._oom_kills:
            return self._oom_kills.since_last(status == KILLED and self._verdict is None)
        return "" if status in (0, SIGNALLED + signal.SIGTERM) else kills_beneath(self._order)

    def _sizes(self) -> tuple[int, int]:
        stdout, stderr = map(self._outputs.streams.get, (0, 1))
        return stdout.size if stdout else 0, stderr.size if stderr else 0

    def _ending(self) -> record.Ending:
        code = -signal.SIGKILL if self._status is None else self._status
        lack, fault = self._out_of_memory(status_of(code)), ""
        for extension in self._extensions:
            fault = fault or extension.fault_at_exit()
        verdict = self._verdict
        if not (verdict or lack) and (cause := self._program.explain(code)):
            verdict = "failed", None, cause, 0
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (
            *conclude(code, verdict, lack, fault, self._leftovers),
            usage.ru_utime + usage.ru_stime,
            usage.ru_maxrss * 1024,
            *self._sizes(),
            self._meter.read(usage),
            self._survivors,
        )
