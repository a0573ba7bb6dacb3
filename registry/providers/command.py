"""Nodes from an admin's own commands: for a cloud, containers or a hypervisor."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from uemfs.registry.providers import programs
from uemfs.registry.providers.interface import Allocation, Progress, Provider
from uemfs.registry.providers.options import BadOption, Options, Settings, text

MAX_HANDLE_CHARS = 1024
GONE = 1  # the exit status of `status`


class Command(Provider):
    is_personal = False

    def __init__(self, settings: Settings, options: Options) -> None:
        super().__init__(settings, options)
        self._commands: dict[str, tuple[str, ...]] = {
            key: options.take(key, _argv, ()) for key in ("start", "stop", "status")
        }
        options.refuse_the_rest()  # first, since a slip of the pen explains a missing key
        for key in ("start", "stop"):
            if not self._commands[key]:
                raise BadOption("", f"it needs a `{key}` command")

    def start(self, allocation: Allocation, papers: bytes) -> str:
        printed = self._run("start", allocation, papers)
        return printed.strip().rpartition("\n")[2].replace("\0", "")[:MAX_HANDLE_CHARS]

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
        self._run("stop", allocation)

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
            self._commands[key],
            data,
            title=f"its {key} command",
            env=os.environ | variables,
            cwd=settings.directory,
            timeout_s=max(settings.patience_s, programs.TIMEOUT_S),
        )


def _argv(value: Any) -> tuple[str, ...]:
    """Text is for the shell; a list is a program and its arguments."""
    return tuple(map(text, value)) if isinstance(value, list) else ("/bin/sh", "-c", text(value))
