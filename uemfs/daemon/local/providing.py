"""The providers that `uem up` is asked for, as tables of the root's configuration.

Bad options raise ValueError.
"""

import os
import re
import shlex
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from uemfs.config import file, values
from uemfs.config.table import entries, fields

Table = dict[str, Any]

_REMOTE_KINDS = ("slurm", "srun", "ssh")
_KEY = re.compile(r"([a-z_]+)=(.*)", re.DOTALL)


def for_slurm(words: Sequence[str]) -> Table:
    _require("sbatch", "--slurm is for a host on which Slurm takes jobs")
    return {"slurm": _keys("--slurm", _split(words))}


def for_ssh(words: Sequence[str]) -> Table:
    """Unless told otherwise it keeps them all, since what a host has is unknown until it joins."""
    from uemfs.registry.providers.hostlist import expand

    _require("ssh", "install OpenSSH's client")
    words = _split(words)
    count = next((at for at, it in enumerate(words) if it[:1] == "-" or "=" in it), len(words))
    hosts, table = " ".join(words[:count]), _keys("--ssh", words[count:])
    try:
        keep = len(expand(hosts))
    except ValueError as error:
        raise ValueError(f"--ssh: {error}") from None
    is_on_demand = table.keys() & {"idle", "nodes"}
    return {"ssh": {"hosts": hosts, "keep": 0 if is_on_demand else keep} | table}


def for_surrounding_allocation() -> Table:
    if "SLURM_JOB_ID" not in os.environ:
        return {}
    from uemfs.registry.providers import hostlist, srun

    keys = srun.surrounding()
    return {"srun": keys | {"keep": len(hostlist.expand(keys["hosts"]))}} if keys else {}


def from_file(path: str) -> Table:
    with file.read(path).checking() as contents:
        tables = fields(
            contents, {"providers": lambda it: entries(it, lambda _, keys: values.table(keys))}
        )
    if not tables:
        raise ValueError(f"{path} must hold tables named like [providers.cloud]")
    return anchored(tables["providers"], os.path.dirname(os.path.abspath(path)))


def anchored(providers: Table, directory: str) -> Table:
    """So that relative paths mean what they did, though the root's file lies elsewhere."""
    tables = {}
    for name, table in providers.items():
        key = next((key for key in table if key.lower() == "dir"), "dir")
        given = os.path.expanduser(str(table.get(key, "")))
        tables[name] = table | {key: os.path.join(directory, given)}
    return tables


def listening_host(providers: Mapping[str, Table]) -> str:
    kinds = (str(table.get("kind", name)).lower() for name, table in providers.items())
    return "0.0.0.0" if any(kind in _REMOTE_KINDS for kind in kinds) else "127.0.0.1"


def steady_address(host: str, config: Path) -> str:
    """With a port at which provided nodes find the root again: its last one, if that is free."""
    last = 0
    with suppress(OSError, ValueError, KeyError):
        last = int(file.read(config).contents["listen"].rpartition(":")[2])
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in last, 0:
        with suppress(OSError), socket.create_server((host.strip("[]"), port), family=family) as it:
            return f"{host}:{it.getsockname()[1]}"
    return f"{host}:0"  # the daemon will say what is wrong


def _require(program: str, remedy: str) -> None:
    if not shutil.which(program):
        raise ValueError(f"{program} is not in PATH; {remedy}")


def _split(words: Sequence[str]) -> Sequence[str]:
    """They may come in one pair of quotes, as the TAGS of --node do."""
    return shlex.split(words[0]) if len(words) == 1 else words


def _keys(option: str, words: Sequence[str]) -> Table:
    """KEY=VALUE words. From a word with a dash to the next of those, they are for the program."""
    table: Table = {}
    passed: list[str] = []
    is_passing = False
    for word in words:
        is_value = is_passing and len(passed[-1]) == 2 and passed[-1][0] == "-"  # -o name=value
        if (match := _KEY.fullmatch(word)) and not is_value:
            if match[1] in table:
                raise ValueError(f"{option}: {match[1]} is given twice")
            table[match[1]], is_passing = match[2], False
        elif is_passing := is_passing or word.startswith("-"):
            passed.append(word)
        else:
            raise ValueError(
                f"{option}: {word!r} is not like time=2h; a COMMAND must follow the word --"
            )
    if passed:
        table["options"] = [*shlex.split(table.get("options", "")), *passed]
    return table
