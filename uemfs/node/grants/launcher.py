"""From a job's command and its share of this node to what each member is started with."""

import hashlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from uemfs.model import placeholders
from uemfs.node.gpus import GPU_VARIABLES, Gpus
from uemfs.node.grants import fittings
from uemfs.node.grants.grant import Grant, GrantRecord
from uemfs.node.running.launch import Borrowing, Launch, Outer
from uemfs.node.systems.system import System
from uemfs.peer.messages.node import Start

THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS", "JULIA_NUM_THREADS"),
)

MAX_NODES_BYTES = 128_000  # Linux starts no program with a variable of 128 KiB


@dataclass(frozen=True)
class Launcher:
    node: str
    socket: str
    system: System
    gpus: Gpus
    kill_grace_s: float
    spool_quota: int  # 0: none
    grants: Mapping[str, Grant] = field(default_factory=dict)  # by job
    python: str = sys.executable

    def ranks(self, start: Start) -> tuple[int, ...]:
        procs = _members_per_node(start)
        first = start.nodes.index(self.node) * procs
        return tuple(range(first, first + procs))

    def launch(self, record: GrantRecord, start: Start, rank: int) -> Launch:
        settings, inherited = start.settings, start.inherited
        procs, is_list = _members_per_node(start), not start.argv
        threads, shares = self._shares(record, start)
        own_shares = shares if is_list else [shares[rank % procs]]
        facts = {"rank": str(rank), "size": str(len(start.nodes) * procs), "node": self.node}
        facts |= {"job": record.ticket.job, "mac": _mac(record.ticket.job, rank)}
        facts["python"] = self.python

        def filled(word: bytes) -> str:
            return placeholders.filled(os.fsdecode(word), facts)

        def path(word: bytes | None, default: str | None = None) -> str | None:
            return default if word is None else filled(word)

        nodes = ",".join(start.nodes)
        chosen_threads = THREAD_VARIABLES if settings.procs or settings.threads or is_list else ()
        overrides = {
            **dict.fromkeys(chosen_threads, str(threads)),
            **{os.fsdecode(key): filled(value) for key, value in start.variables.items()},
            **{f"UEM_{key.upper()}": facts[key] for key in ("job", "rank", "size", "node")},
            "UEM_NODES": nodes if len(nodes) <= MAX_NODES_BYTES else "",
            "UEM_TASK": "",
            "UEM_ADDR": self.socket,
            **self.gpus.variables(record.gpus),
        }
        environment = inherited.environment
        launch = Launch(
            user=record.want.user,
            argv=tuple(map(filled, start.argv)),
            environment=None if environment is None else _decoded(environment),
            overrides=overrides,
            directory=os.path.join(os.fsdecode(inherited.dir), filled(settings.dir))
            if settings.dir
            else os.fsdecode(inherited.dir),
            umask=inherited.umask,
            stdin=None
            if is_list
            else path(settings.stdin, None if start.has_input else os.devnull),
            stdout=path(settings.stdout),
            stderr=path(settings.stderr),
            cpus=tuple(dict.fromkeys(cpu for share in own_shares for cpu in share)),
            mem=record.amounts.get("mem", 0),
            group=str(record.ticket),
            outers=self._outers(record),
            time_limit_s=record.want.time_s if record.want.time_s < float("inf") else None,
            kill_grace_s=self.kill_grace_s,
            quota=self.spool_quota,
            transient=settings.transient,
            slots=tuple(shares) if is_list else (),
            task_time_s=settings.tasktime,
            failfast=settings.failfast and not settings.retry,
            borrowing=Borrowing(record.ticket, start.nodes, settings.loans)
            if settings.loans
            else None,
        )
        launch = fittings.fitted(launch, start, rank, facts["mac"], threads, self.python)
        if not self.system.setup.launcher:
            return launch
        return self._wrapped(launch, own_shares, len(shares))

    def _outers(self, record: GrantRecord) -> tuple[Outer, ...]:
        outers: list[Outer] = []
        while outer := self.grants.get(record.want.inside):
            record = outer.record
            if mem := record.amounts.get("mem"):
                outers.insert(0, Outer(outer.job, str(record.ticket), mem))
        return tuple(outers)

    def _wrapped(self, launch: Launch, shares: list[tuple[int, ...]], procs: int) -> Launch:
        setup, total = self.system.setup, len(self.system.cpus)
        wrappers = tuple(setup.wrapper(it, total, launch.mem // procs, procs) for it in shares)
        if launch.slots:
            launch = replace(launch, wrappers=wrappers)
        else:
            launch = replace(launch, argv=(*wrappers[0], *launch.argv))
        if not setup.partition:
            return launch
        # The launcher starts on Linux, and the other kernel then holds the process to its share.
        on_linux = (tuple(os.sched_getaffinity(0)),) * len(launch.slots)
        return replace(launch, cpus=(), mem=0, outers=(), slots=on_linux)

    def _shares(self, record: GrantRecord, start: Start) -> tuple[int, list[tuple[int, ...]]]:
        """The threads of each member or task slot, and the real CPUs of each."""
        settings, reserved = start.settings, len(record.cpus)
        default = 1 if start.argv else reserved // (settings.threads or 1)
        count = settings.procs or default or 1
        threads = settings.threads or reserved // count
        cpus = self.system.cpus  # a node that declares more goes round them again
        real = [cpus[it % len(cpus)] for it in record.cpus]
        shares = (real[number * threads :][:threads] for number in range(count))
        return threads, [tuple(dict.fromkeys(share)) for share in shares]


def _members_per_node(start: Start) -> int:
    return (start.settings.procs or 1) if start.argv else 1


def _decoded(variables: dict[bytes, bytes]) -> dict[str, str]:
    decoded = {os.fsdecode(key): os.fsdecode(value) for key, value in variables.items()}
    for name in GPU_VARIABLES:
        decoded.pop(name, None)
    return decoded


def _mac(job: str, rank: int) -> str:
    """Locally administered. Members of one job never share one."""
    digest = hashlib.blake2b(job.encode(), digest_size=3).digest()
    return (b"\x52" + digest + (rank % 65536).to_bytes(2)).hex(":")
