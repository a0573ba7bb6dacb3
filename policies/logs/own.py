"""A server's `history` file: JSON Lines, one object for each ended job."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

from uemfs.policies.logs.workload import LATEST_S, Record, Workload

FORMAT = 1

_Count = Annotated[int, msgspec.Meta(ge=0, le=int(LATEST_S))]


class _Versioned(msgspec.Struct):
    format: int


class _Ended(msgspec.Struct):
    id: str
    submitted: float
    started: float | None
    ended: float
    num: _Count
    cpus: _Count
    user: str = ""
    queue: str = ""
    time: float | None = None
    cluster_cpus: _Count = 0
    cluster_nodes: _Count = 0


def read(lines: Iterable[str]) -> Workload:
    workload = Workload()
    for line in lines:
        job = _decode(line)
        if job.cluster_cpus > (workload.processors or 0):
            workload.processors, workload.nodes = job.cluster_cpus, job.cluster_nodes or None
        if job.started is None:
            workload.skipped["never started"] += 1
            continue
        run, size = job.ended - job.started, job.num * job.cpus
        workload.add(
            Record(job.id, job.submitted, run, job.time, size, job.num, job.user, job.queue)
        )
    return workload


def _decode(line: str) -> _Ended:
    try:
        version = msgspec.json.decode(line, type=_Versioned).format
        if version == FORMAT:
            return msgspec.json.decode(line, type=_Ended)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"not a line of a history file, one JSON object a job: {error}") from None
    raise ValueError(f"history format {version} is not the {FORMAT} known here; upgrade uemfs")
