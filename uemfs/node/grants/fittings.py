"""What `splice`, `pty`, `mpi` and `boot` add to a member's launch."""

import itertools
from collections.abc import Mapping

from msgspec.structs import replace

from uemfs.node.running.launch import Launch
from uemfs.peer.messages.node import Start


def fitted(launch: Launch, start: Start, rank: int, mac: str, cpus: int, python: str) -> Launch:
    settings = start.settings
    if not (start.splices or start.is_boot or settings.pty or settings.mpi):
        return launch
    splices = tuple(it.of(rank) for it in start.splices if it.near.rank in (None, rank))
    spliced = {it.near.descriptor for it in splices}
    unused = (number for number in itertools.count(3) if number not in spliced)
    stdin = None if 0 in spliced else launch.stdin
    launch = replace(launch, splices=splices, stdin=stdin, terminal=settings.pty)
    if settings.mpi:
        launch = _as_rank(launch, start, rank, next(unused))
    if start.is_boot:
        launch = replace(launch, argv=(python, "-I", "-m", "uemfs.vm", *launch.argv))
        launch = _as_machine(launch, mac, cpus, settings.procs or 1, next(unused))
    return launch


def _as_rank(launch: Launch, start: Start, rank: int, descriptor: int) -> Launch:
    nodes, procs = len(start.nodes), start.settings.procs or 1
    variables = {
        "PMI_FD": descriptor,
        "PMI_RANK": rank,
        "PMI_SIZE": nodes * procs,
        "MPI_LOCALNRANKS": procs,
        "MPI_LOCALRANKID": rank % procs,
    }
    mpi = descriptor, str(start.ticket), nodes * procs, f"(vector,(0,{nodes},{procs}))"
    return replace(_with(launch, variables), mpi=mpi)


def _as_machine(launch: Launch, mac: str, cpus: int, procs: int, descriptor: int) -> Launch:
    variables = {
        "UEM_MAC": mac,
        "UEM_CPUS": cpus,
        "UEM_MEM": launch.mem // procs,
        "UEM_START_FD": descriptor,
    }
    return replace(_with(launch, variables), start_descriptor=descriptor)


def _with(launch: Launch, variables: Mapping[str, object]) -> Launch:
    added = {key: str(value) for key, value in variables.items()}
    return replace(launch, overrides=launch.overrides | added)
