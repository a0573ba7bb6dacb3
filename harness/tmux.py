"""A command in a real terminal: a tmux server of its own."""

import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import Self


class Tmux:
    """When the command ends, the screen shows `status=N`."""

    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        columns: int = 130,
        rows: int = 32,
    ) -> None:
        self._directory = tempfile.TemporaryDirectory(dir="/tmp")
        self._environment = {**environment, "SHELL": "/bin/sh", "LC_ALL": "C.UTF-8"}
        line = f"{shlex.join(argv)}; echo status=$?; exec cat"
        self._tmux("-f", "/dev/null", "new", "-d", "-x", str(columns), "-y", str(rows), line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tmux("kill-server")
        self._directory.cleanup()

    def screen(self) -> str:
        return self._tmux("capture-pane", "-p")

    def press(self, *keys: str) -> None:
        self._tmux("send-keys", *keys)

    def fact(self, name: str) -> str:
        """Such as `pane_pid` or `pane_title`."""
        return self._tmux("display", "-p", f"#{{{name}}}").strip()

    def _tmux(self, *words: str) -> str:
        argv = ["tmux", "-u", "-S", f"{self._directory.name}/socket", *words]
        return subprocess.check_output(argv, env=self._environment, text=True)
