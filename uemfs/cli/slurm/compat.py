"""`uem compat slurm`. The programs lie in a directory of their own, so they shadow nothing."""

import os
import shlex
import zlib

from uemfs import interpreter
from uemfs.cli.parser import Misuse, Options, UemCommand
from uemfs.cli.slurm import SLURM_COMMANDS
from uemfs.cli.streams import show
from uemfs.model.names import SLURM_PROGRAMS


@UemCommand(
    "compat SYSTEM",
    "Print a line for your shell that puts our own sbatch, srun, salloc, squeue, scancel,\n"
    "sacct, sinfo and scontrol first on its PATH. SYSTEM is `slurm`.",
    [],
    'eval "$(uem compat slurm)"',
).does
def compat(options: Options, system: str) -> int:
    if system.lower() != "slurm":
        raise Misuse(f"there are commands only for slurm, not for {system!r}")
    show(f'export PATH={shlex.quote(programs_directory())}":$PATH"')
    return 0


def state_directory() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.abspath(f"{state}/uemfs-slurm")


def programs_directory() -> str:
    """There is one for each install of uemfs. It is made if need be."""
    python = shlex.join(interpreter.command("uemfs.cli.slurm"))
    directory = f"{state_directory()}/{zlib.crc32(os.fsencode(python)):08x}/{SLURM_PROGRAMS}"
    for name in SLURM_COMMANDS:
        if not os.path.exists(path := f"{directory}/{name}"):
            os.makedirs(directory, exist_ok=True)
            draft = f"{directory}/.{os.urandom(6).hex()}"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
                # Not sh, since dash drops exported functions such as `module`.
                file.write(os.fsencode(f'#!/bin/bash -p\nexec {python} {name} "$@"\n'))
            os.replace(draft, path)
    return directory
