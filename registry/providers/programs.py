"""Running a provider's programs."""

import errno
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from uemfs.model.names import SLURM_PROGRAMS

__all__ = ["Failed", "run"]

TIMEOUT_S = 60.0
MAX_OUTPUT_BYTES = 16 << 20
MAX_WORDS_CHARS = 400


class Failed(OSError):
    def __init__(self, status: int, words: str) -> None:
        super().__init__(errno.EIO, words)
        self.status = status


def environment() -> dict[str, str]:
    """Ours, without the programs and bash functions that stand in for Slurm's commands."""
    path = [it for it in os.get_exec_path() if os.path.basename(it.rstrip("/")) != SLURM_PROGRAMS]
    return {
        key: value
        for key, value in os.environ.items()
        if not (key.startswith("BASH_FUNC_") and "uemfs.cli.slurm" in value)
    } | {"PATH": os.pathsep.join(path)}


def run(
    argv: Sequence[str],
    data: bytes = b"",
    *,
    title: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout_s: float = TIMEOUT_S,
) -> str:
    """Its standard output. Raises OSError, or Failed with the last lines of its errors."""
    title = title or os.path.basename(argv[0])
    # Files, since what it leaves in the background would keep pipes open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = spawn(argv, output, errors, env, cwd)
        try:
            process.communicate(data, timeout_s)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise OSError(errno.ETIMEDOUT, f"{title} did not end within {timeout_s:g} s") from None
        if status := process.returncode:
            words = last_lines(errors).replace(f"{title}: error: ", "")
            raise Failed(status, f"{title} failed: {words or f'its exit status is {status}'}")
        output.seek(0)
        return output.read(MAX_OUTPUT_BYTES).decode(errors="replace")


def spawn(
    argv: Sequence[str],
    output: IO[bytes],
    errors: IO[bytes],
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> subprocess.Popen[bytes]:
    """In a session of its own, where it has no terminal to ask for a password on."""
    try:
        return subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=errors,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        raise OSError(error.errno, f"cannot run {error.filename}: {error.strerror}") from None


def last_lines(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - 4 * MAX_WORDS_CHARS))
    lines = map(str.strip, file.read().decode(errors="replace").splitlines())
    return "; ".join(list(filter(None, lines))[-3:])[-MAX_WORDS_CHARS:]
