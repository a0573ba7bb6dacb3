"""What this machine offers to a daemon that was started as this one was."""

import logging
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from uemfs.node.running.hierarchy import own_place

GPU_QUERY_TIMEOUT_S = 10.0
_GPU_QUERY = ("nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader")
_CPU_TOPOLOGY = "sys/devices/system/cpu"
_X86 = ("x86_64", "i386", "i486", "i586", "i686")

_log = logging.getLogger(__name__)


class Machine(NamedTuple):
    tags: dict[str, str]
    cpus: tuple[int, ...]  # real ids; neighbours share a core, then a cache, then a socket
    mem: int
    gpus: tuple[str, ...]  # ids for CUDA_VISIBLE_DEVICES


def probe(sysroot: Path = Path("/")) -> Machine:
    """Blocks, for as long as nvidia-smi does."""
    system = os.uname()
    tags = {"os": system.sysname.lower(), "arch": system.machine, "kernel": system.release}
    if system.machine in _X86:
        tags["x86"] = ""
    cpus = tuple(sorted(os.sched_getaffinity(0), key=lambda cpu: _position(cpu, sysroot)))
    return Machine(tags, cpus, _memory(), _gpus())


def load(sysroot: Path = Path("/")) -> float:
    try:
        return float((sysroot / "proc/loadavg").read_text().partition(" ")[0])
    except (OSError, ValueError):
        return os.getloadavg()[0]


def _position(cpu: int, sysroot: Path) -> tuple[int, ...]:
    """The first CPU of its socket, of its last cache and of its core, and then itself."""
    position = []
    for name in (
        "topology/core_siblings_list",
        "cache/index3/shared_cpu_list",
        "topology/thread_siblings_list",
    ):
        try:
            sharers = (sysroot / _CPU_TOPOLOGY / f"cpu{cpu}" / name).read_text()
            position.append(int(sharers.replace("-", ",").split(",")[0]))
        except (OSError, ValueError):
            position.append(0)
    return (*position, cpu)


def _memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if place := own_place("memory"):
        name = "memory.max" if place.unified else "memory.limit_in_bytes"
        for directory in (place.directory, *place.directory.parents):
            if directory.is_relative_to(place.top):
                with suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((directory / name).read_text()))
    return min(limits)


def _gpus() -> tuple[str, ...]:
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = _query_gpus() if given != "" else {}
    if given is None:
        # CUDA and nvidia-smi may number the same devices differently; UUIDs leave no doubt.
        return tuple(present.values())
    offered: dict[str, str] = {}
    for name in map(str.strip, given.split(",")):
        uuids = [uuid for uuid in present.values() if name[4:] and uuid.startswith(name)]
        device = uuids[0] if len(uuids) == 1 else present.get(name)
        if not device and not (present and name.startswith("MIG-")):
            break  # as CUDA does, at the first id that names nothing
        offered.setdefault(device or name, name)
    return tuple(offered.values())


def _query_gpus() -> dict[str, str]:
    """Each NVIDIA GPU's index and UUID."""
    try:
        listing = subprocess.run(
            _GPU_QUERY,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=GPU_QUERY_TIMEOUT_S,
            check=True,
        ).stdout.decode(errors="replace")
    except FileNotFoundError:
        return {}
    except (OSError, subprocess.SubprocessError) as error:
        _log.warning("offering no GPUs, since nvidia-smi failed: %s", error)
        return {}
    rows = (line.partition(",") for line in listing.splitlines())
    return {index: uuid.strip() for index, _, uuid in rows if index.isdecimal()}
