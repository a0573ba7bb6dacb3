"""What the user wants of sbatch. It obeys an option's last value, so ours must include theirs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uemfs.registry.providers import hostlist
from uemfs.registry.providers.options import BadOption, Options

MAX_HOSTS = 1 << 16  # to choose among

_SHORT = {
    "N": "nodes",
    "n": "ntasks",
    "c": "cpus-per-task",
    "t": "time",
    "J": "job-name",
    "a": "array",
    "W": "wait",
    "O": "overcommit",
    "Q": "quiet",
    "h": "help",
    "V": "version",
    "p": "partition",
    "C": "constraint",
    "x": "exclude",
    "w": "nodelist",
    "F": "nodefile",
    "M": "clusters",
    "G": "gpus",
    "o": "output",
    "e": "error",
    "s": "oversubscribe",
}
_SHORT_FLAGS = "HOQVWhsv"  # which take no value, so others may follow in the same word
_OURS = {  # and what to do instead
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "tasks-per-node"), "set `nodes`"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu", "tres-per-task"), "set `cpus`"),
    **dict.fromkeys(("gpus-per-socket", "ntasks-per-gpu", "ntasks-per-tres"), "set `gpus`"),
    "time": "set `time`",
    **dict.fromkeys(("mem", "mem-per-gpu"), "set `mem`"),
    "nodefile": "use --nodelist",
    **dict.fromkeys(("job-name", "array", "wrap", "wait", "test-only"), "remove it"),
    **dict.fromkeys(("signal", "overcommit", "uid", "quiet", "help", "usage"), "remove it"),
    "version": "remove it",
}
_GPUS = "gpus", "gpus-per-node", "gpus-per-task"
_READ = {  # with the variables that stand in for them; the first that is set counts
    "partition": ("SBATCH_PARTITION",),
    "constraint": ("SBATCH_CONSTRAINT",),
    "clusters": ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"),
    "gres": ("SBATCH_GRES",),
    "gpus": ("SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK", "SBATCH_GPUS"),
    "mem-per-cpu": ("SBATCH_MEM_PER_CPU",),
    **dict.fromkeys(("exclude", "nodelist", "output", "error"), ()),
}
_SAME = {"cluster": "clusters", **dict.fromkeys(_GPUS, "gpus")}
_FLAGS = "exclusive", "oversubscribe"

_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?::(?!\d+$)[^:]+)?(?::(\d{1,6}))?", re.ASCII)
_MEMORY = re.compile(r"(\d{1,15})(?:([KMGT])B?)?", re.ASCII | re.IGNORECASE)


class SbatchOptions(NamedTuple):
    partition: str
    constraint: str
    clusters: str
    allowed: list[str]  # hosts; all if there are none
    excluded: list[str]
    gres: str
    gpus: int  # in `gres`
    mib_per_cpu: int
    is_exclusive: bool
    passed: list[str]  # as they are


def sbatch_options(options: Options, directory: Path) -> SbatchOptions:
    read = {key: next(filter(None, map(os.environ.get, it)), "") for key, it in _READ.items()}
    read |= {key: options.text(key, read[key]) for key in ("partition", "constraint")}
    given = {key: options.text(key) for key in ("account", "qos", "reservation")}
    passed = [f"--{key}={value}" for key, value in given.items() if value]
    passed += _parse_options(options.words("options"), read)
    passed += [f"--partition={read['partition']}"] if read["partition"] else []
    # The job starts in /, where it could not write them.
    passed += [f"--{it}={directory / read[it]}" for it in ("output", "error") if read[it]]
    gres = [it for it in read["gres"].split(",") if it not in ("", "none")]
    if read["gpus"]:
        gres = [it for it in gres if not _GPU_GRES.fullmatch(it)]
        gres += (f"gpu:{it}" for it in read["gpus"].split(","))
    return SbatchOptions(
        read["partition"],
        read["constraint"],
        read["clusters"],
        _hosts("nodelist", read["nodelist"], directory),
        _hosts("exclude", read["exclude"], directory),
        ",".join(gres),
        sum(int(match[1] or 1) for match in map(_GPU_GRES.fullmatch, gres) if match),
        _mebibytes(read["mem-per-cpu"] or "0"),
        "--exclusive" in passed or os.environ.get("SBATCH_EXCLUSIVE") == "exclusive",
        passed,
    )


def _parse_options(given: Sequence[str], read: dict[str, str]) -> list[str]:
    """The words to pass on. The values of those that the provider joins go into `read`."""
    words, passed, may_be_value = list(given), [], False
    while words:
        word = words.pop(0)
        if word in ("--", ":") or not (word.startswith("-") or may_be_value):  # the script's name
            raise BadOption("options", f"{word!r} is no option; a COMMAND must follow the word --")
        if word.startswith("--"):
            spelled, _, value = word.partition("=")
            name = _unabbreviated(spelled[2:])
        elif word.startswith("-"):
            if word[2:] and word[1] in _SHORT_FLAGS:
                words.insert(0, f"-{word[2:]}")
                word = word[:2]
            spelled, value, name = word[:2], word[2:], _SHORT.get(word[1:2], "")
        else:
            spelled = value = name = ""
        if name in _OURS:
            raise BadOption("options", f"the provider decides on {spelled} itself; {_OURS[name]}")
        if name not in _READ:
            passed.append(f"--{name}" if name in _FLAGS and not value else word)
        elif value or (words and not words[0].startswith("-")):
            read[name] = value or words.pop(0)
        else:
            raise BadOption("options", f"{spelled} needs a value")
        may_be_value = word == spelled and name not in (*_READ, *_FLAGS)
    return passed


def _unabbreviated(name: str) -> str:
    """sbatch takes any start of an option's name that is no other's."""
    known = {it: it for it in (*_OURS, *_READ, *_FLAGS)} | _SAME
    meant = {meaning for it, meaning in known.items() if it.startswith(name)}
    return known.get(name) or (meant.pop() if len(meant) == 1 else name)


def _hosts(option: str, text: str, directory: Path) -> list[str]:
    """sbatch takes a value with a slash for a file's name."""
    try:
        listed = (directory / text).read_text("utf-8-sig") if "/" in text else text
        return hostlist.expand(re.sub("#.*", "", listed), MAX_HOSTS) if text else []
    except (OSError, ValueError) as error:
        raise BadOption("options", f"--{option}: {error}") from None


def _mebibytes(text: str) -> int:
    if not (match := _MEMORY.fullmatch(text)):
        raise BadOption("options", f"--mem-per-cpu: {text!r} is not a size like 500M or 4G")
    kibibytes = int(match[1]) << 10 * "KMGT".index((match[2] or "M").upper())
    return -(-kibibytes // 1024)
