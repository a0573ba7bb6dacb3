"""Keeping what is known of each application up to date with this server's history."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from math import inf

import msgspec

from uemfs.model.describe import HISTORY_FORMAT
from uemfs.model.query import Query, parse
from uemfs.model.record import ServerRecord
from uemfs.policies.app_history import AppHistory, Rules
from uemfs.policies.placement import Cluster, Run
from uemfs.policies.traits import Traits
from uemfs.registry.event_log import EventLog
from uemfs.registry.index import Index

RECENT_BYTES = 16 << 20  # of the history file: some 30,000 jobs

_MARK = b'"run_seconds"'  # only the lines of jobs with an app= have it
_COUNTED_STATES = ("done", "failed", "timeout")  # a killed or lost job says nothing of its system


class _AppRun(msgspec.Struct):
    format: int
    state: str
    terms: str
    os_config: str
    run_seconds: float
    parallelism: float
    syscall_rate: float
    switch_rate: float
    kernel_share: float


class Apps:
    def __init__(self, index: Index, event_log: EventLog, rules: Rules) -> None:
        self._index, self._event_log = index, event_log
        self._app_history = AppHistory(rules)
        self._loading: asyncio.Future[None] | None = None

    async def cluster(self, query: Query, nodes: Sequence[ServerRecord]) -> Cluster:
        """Until a job names an application, none of this costs anything."""
        if not query.app:
            return Cluster(nodes)
        if not self._loading:
            following = self._event_log.follow_history(RECENT_BYTES, self._add)
            self._loading = asyncio.ensure_future(following)
        await asyncio.shield(self._loading)
        everyone = self._index.records | {node.name: node for node in nodes}
        return self._app_history.cluster(query, nodes, everyone.values())

    def _add(self, line: bytes) -> None:
        if _MARK not in line:
            return
        with suppress(msgspec.DecodeError, OSError):  # a line cut short teaches nothing
            job = msgspec.json.decode(line, type=_AppRun)
            if job.format != HISTORY_FORMAT or job.state not in _COUNTED_STATES:
                return
            query = parse(tuple(job.terms.split("/")))
            if job.state == "done" and job.run_seconds > 0:
                traits = Traits(
                    job.parallelism, job.syscall_rate, job.switch_rate, job.kernel_share
                )
                self._app_history.add(query, Run(job.os_config, job.run_seconds), traits)
            else:
                self._app_history.add(query, Run(job.os_config, inf), None)
