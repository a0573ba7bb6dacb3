"""A shepherd's life: take the order, become the user, supervise the program, record its exit."""

import _socket
import errno
import os
import resource
import select
import time

from . import process_tree, record, system, wire
from .exit_status import OWN_STATUS, conclude, status_of
from .extension import load_extensions
from .link import DaemonConnection
from .memory import OomKills, OomScore, kills_beneath
from .meter import Meter
from .order import Order
from .program import Program, load_engine
from .record import ExitRecord
from .share import DiskShare
from .streams import InputPipe, OutputPipes
from .system import KILLED, NOT_RUNNABLE, O_PATH, RLIMIT_LOCKS, SIGNALLED, signal, unexpected
from .time_limit import Terminator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_SLEEP_S = 86400.0  # poll takes 32 bits of milliseconds
_SHORTAGES = {errno.ENOSPC: "the node's disk is full", errno.ENOMEM: "out of memory"}


def run_member(listener: _socket.socket, meter: Meter, score: OomScore) -> None:
    link = DaemonConnection(listener)
    link.accept()
    messages: list[tuple[Any, ...]] = []
    while not messages:
        messages = link.receive()
        if not link.connection:
            return
    order = Order()
    vars(order).update(messages[0][1])
    record_file = os.open(order.record, os.O_WRONLY)
    try:
        os.pwrite(record_file, b"\1", record.BEGUN_AT)
        supervisor = _Supervisor(order, link, meter, score)
    except OSError as error:
        cause = str(error) if error.filename else error.strerror
        reason = f"cannot set up the job: {_SHORTAGES.get(error.errno or 0, cause)}"
        ended = ExitRecord("failed", NOT_RUNNABLE, reason, error.errno or 0)
    except Exception as error:
        reason = f"cannot set up the job: {unexpected(error)}"
        ended = ExitRecord("failed", NOT_RUNNABLE, reason, errno.EIO)
        ended.has_survivors = True
    else:
        ended = supervisor.run(messages[1:])
    try:
        ended.write(record_file)
    finally:
        link.send(wire.encode(wire.ENDED, ended.pack()))


class _Supervisor:
    def __init__(self, order: Order, link: DaemonConnection, meter: Meter, score: OomScore) -> None:
        self._order, self._link, self._meter, self._score = order, link, meter, score
        self._terminator = terminator = Terminator(order)
        self._told: object = None  # the last status that the daemon was sent
        spools = _create_spools(order)
        share = os.open(order.share, O_PATH)
        theirs = {wire.SHARE: os.dup(share)} if order.slots else {}  # the program's descriptors
        self._extensions = load_extensions(order, link, terminator.fail)
        for extension in self._extensions:
            extension.open(theirs)
        entrances = process_tree.make_cgroups(order)
        self._oom_kills = None if order.slots else OomKills(order, order.memory_cgroup)
        engine = load_engine() if order.slots else None
        self._become_user()
        self._outputs = OutputPipes(order, spools, DiskShare(order, share))
        self._input = self._make_pipes(spools, theirs)

        # Messages from the daemon. Any other goes to the extensions.
        self._handlers: dict[int | str, Callable[..., None]] = {
            wire.SIGNAL: terminator.pass_on,
            wire.KILL: terminator.kill,
            wire.FAIL: lambda reason: terminator.fail(None, reason),
            wire.FEED: self._input.feed,
            wire.WATCH: self._outputs.watch,
            wire.DROP: self._outputs.drop,
        }

        self._child_ended = system.wakeup_pipe()
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        self._send_status()  # first: a daemon that has heard nothing may try another shepherd
        terminator.start_clock()
        meter.start()
        if not order.has_memory_limit:
            score.make_first_victim()
        self._program = Program(order, entrances, theirs, engine)

    def _become_user(self) -> None:
        order, hard = self._order, resource.getrlimit(RLIMIT_LOCKS)[1]
        if hard == resource.RLIM_INFINITY:
            resource.setrlimit(RLIMIT_LOCKS, (order.mark, hard))
        for extension in self._extensions:
            extension.before_user()
        if order.credentials:
            uid, gid, groups = order.credentials
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
        os.umask(order.umask)

    def _make_pipes(self, spools: dict[int, int], theirs: dict[int, int]) -> InputPipe:
        """As the user, so that the program can open them again as /dev/stdout."""
        stdin = InputPipe(None)
        for extension in self._extensions:
            stdin = extension.take_streams(theirs, self._outputs) or stdin
        if self._order.stdin is None and 0 not in theirs:
            theirs[0], feeding = os.pipe()
            stdin = InputPipe(feeding)
        for stream in spools:
            if stream + 1 not in theirs and stream not in self._outputs.streams:
                pipe, theirs[stream + 1] = os.pipe()
                self._outputs.open(stream, pipe)
        return stdin

    def run(self, messages: "list[tuple[Any, ...]]") -> ExitRecord:
        try:
            for message in messages:
                self._handle(*message)
            while not self._terminator.is_over:
                self._turn()
                if not self._terminator.is_over:
                    self._send_status()
            self._outputs.drain()
            self._check_outputs()
            ended = self._exit_record()
        except Exception as error:
            ended = ExitRecord("failed", KILLED, f"its shepherd process broke: {unexpected(error)}")
            ended.has_survivors = True
        ended.stdout_size, ended.stderr_size = self._outputs.size(0), self._outputs.size(1)
        return ended

    def _turn(self) -> None:
        link, terminator, feeding = self._link, self._terminator, self._input.pipe
        listener = link.listener.fileno()
        connection = link.connection.fileno() if link.connection else -1
        children = self._program.report if terminator.is_starting else self._child_ended
        outputs = self._outputs.streams.items()
        flowing = {stream: it.pipe for stream, it in outputs if not (it.ended or it.blocked)}
        poll = select.poll()
        poll.register(children, select.POLLIN)
        # A new daemon is accepted only after all that the last one sent has been handled.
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
        sleep_s = min(max(terminator.deadline - time.monotonic(), 0), _MAX_SLEEP_S)
        ready = dict(poll.poll(sleep_s * 1000))

        for stream, pipe in flowing.items():
            if pipe in ready:
                self._outputs.on_ready(stream, ready[pipe])
        if feeding in ready:
            self._input.on_ready(ready[feeding])
        if self._child_ended in ready:
            os.read(self._child_ended, select.PIPE_BUF)
            terminator.reap()
        elif children in ready:
            self._on_started()
        if listener in ready:
            link.accept()
            self._told = None
        elif events := ready.get(connection):
            if events & select.POLLOUT:
                link.send()
            if events & ~select.POLLOUT:
                for message in link.receive():
                    self._handle(*message)
        for extension in self._extensions:
            extension.on_turn(ready)
        self._check_outputs()
        terminator.check_deadline()

    def _handle(self, kind: int | str, *words: "Any") -> None:
        if kind in self._handlers:
            self._handlers[kind](*words)
        else:
            for extension in self._extensions:
                extension.handle(kind, *words)

    def _check_outputs(self) -> None:
        self._outputs.check()
        if fault := self._outputs.fault:
            self._terminator.fail(None, *fault)

    def _send_status(self) -> None:
        """Only if it has changed, or if output came that the daemon waits for."""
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
        status = (not self._terminator.is_starting, blocked, self._input.taken, self._input.state)
        if status != self._told:
            self._told = status
            self._link.send(wire.encode(wire.STATUS, *status, ended))

    def _on_started(self) -> None:
        if not self._order.has_memory_limit:
            self._score.restore()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGCHLD,))
        failure = self._program.collect()
        self._terminator.on_started(self._program.pid, failure)

    def _out_of_memory(self, status: int) -> str:
        """A task engine reports its tasks' kills by itself, unless it was the victim."""
        if self._oom_kills:
            return self._oom_kills.since_last(status == KILLED and not self._terminator.cause)
        return "" if status in (0, SIGNALLED + signal.SIGTERM) else kills_beneath(self._order)

    def _exit_record(self) -> ExitRecord:
        terminator, cause = self._terminator, self._terminator.cause
        code = -signal.SIGKILL if terminator.code is None else terminator.code
        out_of_memory, fault = self._out_of_memory(status_of(code)), ""
        for extension in self._extensions:
            fault = fault or extension.fault_at_exit()
        if not (cause or out_of_memory) and (reason := self._program.explain(code)):
            cause = ExitRecord("failed", OWN_STATUS, reason)
        ended = conclude(code, cause, out_of_memory, fault, terminator.leftovers)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        ended.cpu_seconds, ended.max_rss = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
        ended.usage, ended.has_survivors = self._meter.read(usage), terminator.has_survivors
        return ended


def _create_spools(order: Order) -> dict[int, int]:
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
            os.fchown(spool, order.credentials[0], -1)  # the owner says in whose share it counts
    return spools
