"""Reading the `#SBATCH` lines of a script as sbatch does, which is not as a shell would."""

import os
import re

from uemfs.cli.parser import Misuse
from uemfs.cli.slurm.job_options import SBATCH
from uemfs.cli.slurm.parsing import Answered, Given, unsupported
from uemfs.cli.streams import complain
from uemfs.model import script

_PIECE = re.compile(r"""\\(.?)|"([^"]*)"|'([^']*)'|([^\s\\"'#]+)|(\s+)|(#.*)|(.)""")


def script_options(text: bytes, name: str, *, warns: bool) -> Given:
    """Lines that are indented or follow a command are skipped; `warns` says so."""
    given: Given = {}
    lines = os.fsdecode(script.runnable(text)).split("\n")
    command = next((n for n, it in enumerate(lines) if it.lstrip()[:1] not in "#"), len(lines))
    for number, line in enumerate(lines[:command], 1):
        if not line.startswith("#SBATCH"):
            continue
        try:
            options, operands = SBATCH.parse(_words(line.removeprefix("#SBATCH")))
            if operands[:1] in (["hetjob"], ["packjob"]):
                raise unsupported("a heterogeneous job")
            if operands:
                raise Misuse(f"Invalid directive found in batch script: {operands[0]}")
        except Answered:
            raise Misuse(f"line {number} of {name}: that option is for the command line") from None
        except Misuse as misuse:
            raise Misuse(f"line {number} of {name}: {misuse}") from None
        given |= options
    for found in script.directives(text) if warns else ():
        is_indented = not lines[min(found.line, len(lines)) - 1].startswith("#")
        if found.scheduler == "SBATCH" and (found.is_late or is_indented):
            cause = "follows a command" if found.is_late else "is indented"
            complain(
                "sbatch", f"line {found.line} of {name} {cause}, so Slurm ignores it, as we do"
            )
    return given


def refuse_other_directives(text: bytes, name: str) -> None:
    """Slurm's sbatch would act on them."""
    for found in script.directives(text):
        if found.scheduler in ("PBS", "BSUB") and not found.is_late:
            what = f"line {found.line} of {name}: #{found.scheduler}"
            raise unsupported(what, "write #SBATCH lines, or give --ignore-pbs")


def _words(text: str) -> list[str]:
    """An unquoted `#` starts a comment even inside a word."""
    words: list[list[str]] = [[]]
    for piece in _PIECE.finditer(text):
        if piece[7]:
            raise Misuse(f"Unmatched `{piece[7]}`")
        if piece[5] or piece[6]:
            words.append([])
        else:
            words[-1].append(piece[piece.lastindex or 0])
    return ["".join(word) for word in words if word]
