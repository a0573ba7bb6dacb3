"""Nodes from an admin's own commands: for a cloud, containers or a hypervisor."""

import os
import shlex
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil
from msgspec.structs import replace

from uemfs.config.values import text
from uemfs.registry.providers import programs
from uemfs.registry.providers.interface import Allocation, Progress, Provider
from uemfs.registry.providers.options import BadOption, Options, Settings

MAX_HANDLE_CHARS = 1024
POLL_S = 0.05
GONE = 1  # the exit status of `status`

_NAMED = ("/bin/sh", "-c", '"$@"; exit')  # a shell that waits, and that its $0 lets us find again


class CommandProvider(Provider):
    is_personal = False

    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._commands: dict[str, tuple[str, ...]] = {
            key: options.take(key, _argv, ()) for key in ("start", "stop", "status")
        }
        self._timeout_s = max(settings.patience_s, programs.TIMEOUT_S)
        options.refuse_the_rest()  # first, since a misspelt key explains a missing one
        for key in ("start", "stop"):
            if not self._commands[key]:
                raise BadOption("", f"it needs a `{key}` command")

    def start(self, allocation: Allocation, papers: bytes) -> str:
        return _handle_in(self._run("start", allocation, papers))

    def follow(self, allocations: Sequence[Allocation]) -> Mapping[str, Progress]:
        ended: dict[str, Progress] = {}
        if not self._commands["status"]:
            return ended
        for allocation in allocations:
            try:
                self._run("status", allocation)
            except programs.Failed as failure:
                if failure.status != GONE:
                    raise
                ended[allocation.name] = Progress("ended", "its status command says it is gone")
        return ended

    def stop(self, allocation: Allocation) -> None:
        handle = allocation.handle or _handle_in(self._await_orphan(allocation.label))
        self._run("stop", replace(allocation, handle=handle))

    def _await_orphan(self, label: str) -> str:
        """What a `start` prints that has outlived its registry, and may yet make a machine."""
        for process in (it for it in psutil.process_iter() if _is_start(it, label)):
            deadline = time.monotonic() + self._timeout_s
            with suppress(FileNotFoundError), open(f"/proc/{process.pid}/fd/1", "rb") as output:
                while _is_start(process, label):
                    if time.monotonic() > deadline:
                        os.killpg(process.pid, signal.SIGKILL)
                    time.sleep(POLL_S)
                return output.read(programs.MAX_OUTPUT_BYTES).decode(errors="replace")
        return ""

    def _run(self, key: str, allocation: Allocation, data: bytes = b"") -> str:
        amounts, settings = allocation.offer.amounts, self.settings
        variables = {
            "UEM_DAEMON": shlex.join((*settings.uem, "node")),
            "UEM_NODE": allocation.nodes[0],
            "UEM_LABEL": allocation.label,
            "UEM_HANDLE": allocation.handle,
            **{f"UEM_{it.upper()}": str(amounts.get(it, 0)) for it in ("cpus", "mem", "gpus")},
        }
        return programs.run(
            (*_NAMED, allocation.label) * (key == "start") + self._commands[key],
            data,
            title=f"its {key} command",
            env=programs.environment() | variables,
            cwd=settings.directory,
            timeout_s=self._timeout_s,
        )


def _is_start(process: psutil.Process, label: str) -> bool:
    with suppress(psutil.Error):
        return process.cmdline()[:4] == [*_NAMED, label] and process.uids().real == os.getuid()
    return False


def _handle_in(printed: str) -> str:
    return printed.strip().rpartition("\n")[2].replace("\0", "")[:MAX_HANDLE_CHARS]


def _argv(value: Any) -> tuple[str, ...]:
    """Text is for the shell; a list is a program and its arguments."""
    return tuple(map(text, value)) if isinstance(value, list) else ("/bin/sh", "-c", text(value))
