"""Reading a profile's sources and running its commands. All of it blocks, and raises OSError."""

import errno
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from uemfs.model.tags import MAX_VALUE_CHARS
from uemfs.node.systems.profiles import ValueSource

READ_TIMEOUT_S = 10.0
MAX_CPU_ID = 65535

_CPU_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?", re.ASCII)
_MAX_SAID_CHARS = 300


@dataclass(frozen=True)
class Sysroot:
    directory: Path
    node: str

    def path(self, name: str) -> Path:
        is_kernels = name.startswith(("/sys/", "/proc/"))
        return self.directory / name[1:] if is_kernels else Path(name)

    def text(self, source: ValueSource) -> str | None:
        """After its pattern and before its `take`. None if it is not there."""
        text = self._whole(source)
        if text is not None and source.pattern:
            found = re.search(source.pattern, text, re.MULTILINE)
            text = found and found[found.lastindex or 0]
        return source.default if text is None else text.strip()

    def value(self, source: ValueSource) -> str | None:
        text = self.text(source)
        if text is None or source.take == "text":
            return text and text[:MAX_VALUE_CHARS]
        if source.take == "count":
            return str(len(cpu_ids(text)))
        try:
            return str(sum(map(int, text.split())))
        except ValueError:
            raise OSError(errno.EINVAL, f"{text[:40]!r} is not a row of numbers") from None

    def run(self, command: Sequence[str], timeout_s: float) -> str:
        """What it prints. If it fails, the error has its last words."""
        shown = shlex.join(command)
        environment = os.environ | {"UEM_NODE": self.node, "UEM_SYSROOT": str(self.directory)}
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            raise OSError(error.errno, f"cannot run {command[0]}: {error.strerror}") from None
        with process:
            try:
                output, complaints = process.communicate(timeout=timeout_s)
            except subprocess.TimeoutExpired:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise OSError(errno.ETIMEDOUT, f"`{shown}` took over {timeout_s:g} s") from None
        if process.returncode:
            said = " ".join((complaints or output).split())[-_MAX_SAID_CHARS:]
            fault = f"`{shown}` exited with status {process.returncode}"
            raise ChildProcessError(errno.ECHILD, f"{fault}: {said}" if said else fault)
        return output

    def _whole(self, source: ValueSource) -> str | None:
        try:
            if source.exists:
                return "yes" if self.path(source.exists).exists() else None
            if source.command:
                return self.run(source.command, READ_TIMEOUT_S)
            text = self.path(source.file or "/proc/cmdline").read_text(errors="replace")
        except (FileNotFoundError, NotADirectoryError, ChildProcessError):
            return None
        return _argument(text, source.cmdline) if source.cmdline else text


def _argument(cmdline: str, name: str) -> str | None:
    """The last value given, as Linux takes it; what follows `--` is for init."""
    value = None
    for word in re.findall(r'(?:[^\s"]|"[^"]*")+', cmdline):
        if word == "--":
            break
        key, equals, text = word.replace('"', "").partition("=")
        if key.replace("-", "_") == name.replace("-", "_"):
            value = text if equals else "yes"
    return value


def cpu_ids(text: str) -> tuple[int, ...]:
    """From a kernel's list, such as `1-3,8`."""
    ids: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        span = _CPU_RANGE.fullmatch(part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) <= MAX_CPU_ID:
            raise OSError(errno.EINVAL, f"{text[:40]!r} is not a list of CPUs such as 1-3,8")
        ids.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return tuple(sorted(ids))


def cpu_list(ids: Iterable[int]) -> str:
    spans = []
    for _, neighbours in groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        first, *others = (cpu for _, cpu in neighbours)
        spans.append(f"{first}-{others[-1]}" if others else str(first))
    return ",".join(spans)
