"""`python -m uemfs.cli.slurm COMMAND [ARG...]`, which the programs of `uem compat slurm` run."""

import gc
import sys

from uemfs.cli.dispatch import run_command
from uemfs.cli.parser import Misuse
from uemfs.cli.slurm import SLURM_COMMANDS
from uemfs.cli.slurm.parsing import Answered
from uemfs.cli.streams import complain, show

_MISUSED = {"sbatch": 255, "srun": 255, "salloc": 255}  # and 1 from the others


def _run(words: list[str]) -> int:
    if not words or (name := words[0]) not in SLURM_COMMANDS:
        complain("uemfs.cli.slurm", f"name one of {', '.join(SLURM_COMMANDS)}")
        return 2
    try:
        return int(__import__(f"uemfs.cli.slurm.{name}", fromlist=["main"]).main(words[1:]))
    except Answered as answer:
        show(str(answer))
        return 0
    except Misuse as misuse:
        complain(f"{name}: error", str(misuse))
        return _MISUSED.get(name, 1)
    except OSError as error:
        if error.filename == "standard output":
            raise
        complain(f"{name}: error", error)
        return 1


if __name__ == "__main__":
    gc.disable()  # a listing makes many objects, and little garbage
    sys.exit(run_command(_run))
