"""One place for a task to run: starting it, keeping its output, and ending it."""

import os
import time

from ..order import Order
from ..system import signal
from .outlet import Capture
from .shell import Shell
from .words import numbered

NEVER = float("inf")

_TIMED_OUT = 124
_NOT_RUNNABLE = 126
_SIGNALLED = 128
_READ_BYTES = 1 << 16
_STDERR = 1
_DUP2 = os.POSIX_SPAWN_DUP2


class Slot:
    def __init__(self, order: Order, number: int) -> None:
        self._order = order
        self._environment = {os.fsencode(k): os.fsencode(v) for k, v in order.environment.items()}
        self._environment[b"UEM_SLOT"] = b"%d" % number
        self._scratch = self._environment.get(b"TMPDIR") or b"/tmp"
        self._shell = Shell(self._environment)
        self._wrapper = list(map(os.fsencode, order.wrappers[number])) if order.wrappers else []
        self._limit_s = order.task_time_s or NEVER

    def start(self, message: bytes) -> bool:
        """Whether a process runs. Either way, `finish` must follow."""
        self.task, _, line = message.partition(b" ")
        self._environment[b"UEM_TASK"], line = numbered(line, self.task)
        self.captures: list[Capture | None] = [None, None]
        self._verdict: int | None = None
        self.pid = 0
        # The writing ends stay open here, so that a task's exit wakes the loop only once.
        stdout, stderr = os.pipe(), os.pipe()
        self.pipes, self._ends = (stdout[0], stderr[0]), (stdout[1], stderr[1])
        self.started = time.monotonic()
        self.deadline = self.started + self._limit_s
        try:
            self.pid = self._spawn(line)
        except OSError as error:
            self._overrule(_NOT_RUNNABLE, f"cannot start the task: {error.strerror}")
        return bool(self.pid)

    def _spawn(self, line: bytes) -> int:
        actions = ((_DUP2, self._ends[0], 1), (_DUP2, self._ends[1], 2))
        environment = self._environment
        if not self._wrapper and (words := self._shell.plain_words(line)):
            try:
                return os.posix_spawnp(
                    words[0], words, environment, file_actions=actions, setpgroup=0, setsigmask=()
                )
            except OSError:
                pass  # the shell runs a script that has no #!, or else says what is wrong
        words = [*self._wrapper, *self._shell.command(line)]
        return os.posix_spawn(
            words[0], words, environment, file_actions=actions, setpgroup=0, setsigmask=()
        )

    def collect(self, stream: int) -> bool:
        """Take what there is of one stream. Returns whether more should be taken."""
        data = os.read(self.pipes[stream], _READ_BYTES)
        if not data:
            return False
        capture = self._capture(stream)
        try:
            capture.add(data)
        except OSError as error:
            where = os.fsdecode(self._scratch)
            return self._cut_off(f"cannot keep the task's output in {where}: {error.strerror}")
        if capture.size > self._order.window:
            return self._cut_off(f"the task wrote more than {self._order.window} bytes, the quota")
        return True

    def on_deadline(self, now: float) -> None:
        if self._verdict is None:
            self._overrule(_TIMED_OUT, f"the task ran past its limit of {self._limit_s:g} s")
            self.signal(signal.SIGTERM)
            self.signal(signal.SIGCONT)
            self.deadline = now + self._order.kill_grace_s
        else:
            self.signal(signal.SIGKILL)
            self.deadline = NEVER

    def signal(self, number: int) -> None:
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return

    def finish(self, code: int) -> int:
        """End what the task left running, take the rest of its output, and give its status."""
        if self.pid:
            self.signal(signal.SIGKILL)
        for stream, pipe in enumerate(self.pipes):
            os.close(self._ends[stream])
            os.set_blocking(pipe, False)  # a process that left its group may hold the other end
            try:
                while self.collect(stream):
                    continue
            except BlockingIOError:
                pass
            os.close(pipe)
        if self._verdict is None:
            return code if code >= 0 else _SIGNALLED - code
        try:  # noqa: SIM105
            self._capture(_STDERR).add(os.fsencode(f"uemfs: {self._reason}\n"))
        except OSError:
            pass
        return self._verdict

    def _capture(self, stream: int) -> Capture:
        capture = self.captures[stream] = self.captures[stream] or Capture(self._scratch)
        return capture

    def _cut_off(self, reason: str) -> bool:
        self._overrule(_SIGNALLED + signal.SIGKILL, reason)
        self.signal(signal.SIGKILL)
        return False

    def _overrule(self, status: int, reason: str) -> None:
        if self._verdict is None:
            self._verdict, self._reason = status, reason
