"""Having idle nodes change their systems for the jobs that wait, where their admins allow it.

Nothing is remembered here: a node that is changing, or has failed to, says so as its `reason`.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter

from uemfs.model.record import ServerRecord
from uemfs.model.systems import retuning_in, retunings
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.node import Retune
from uemfs.registry.index import Index
from uemfs.registry.matching import lack
from uemfs.registry.placing.reserver import PendingJob, Reserver

MAX_FAILURES = 3  # nodes left drained by one change, so that a bad command cannot drain them all

Change = tuple[str, str]  # a parameter and its value


class Retuner:
    def __init__(self, mesh: Mesh, index: Index, reserver: Reserver, tasks: TaskSet) -> None:
        self.awaited: dict[str, str] = {}  # by job: the reason for its wait
        self._mesh, self._index, self._reserver = mesh, index, reserver
        self._asked: dict[str, Change] = {}  # by node, until it answers
        self._tasks = tasks

    def consider(
        self, kinds: Callable[[Callable[[PendingJob], bool]], list[list[PendingJob]]]
    ) -> None:
        """`kinds` selects waiting jobs, oldest first. A node that suits one is kept for it."""
        index, self.awaited = self._index, {}
        ours = index.own_nodes(among=index.names_with("retunable"))
        nodes = list(map(self._reserver.with_requests, ours))  # a job may be on its way to one
        if not nodes:
            return
        nodes.sort(key=attrgetter("name"))
        changes = (retuning_in(node.info.get("reason", "")) for node in nodes)
        failures = Counter(change[:2] for change in changes if change and change[2])
        barred = {change for change, count in failures.items() if count >= MAX_FAILURES}
        keys = {key for node in nodes for key, _ in retunings(node.info)}

        def names_one(pending: PendingJob) -> bool:
            return any(term.key in keys for term in pending.query.filters)

        for alike in kinds(names_one):
            nodes = self._provide(alike, nodes, barred)

    def _provide(
        self, alike: list[PendingJob], nodes: list[ServerRecord], barred: set[Change]
    ) -> list[ServerRecord]:
        """Returns the nodes that are left for younger jobs."""
        pending, index = alike[0], self._index
        found = index.select(pending.query.filters, index.names_of("node"))
        matching = map(self._reserver.with_requests, found)
        suited = [
            node for node in matching if _is_ready(node, pending) and node.name not in self._asked
        ]
        coming = [
            it for it in nodes if (change := self._under_way(it)) and _serves(it, change, pending)
        ]
        possible = [
            (node, change)
            for node in nodes
            if node.state == "up" and node.name not in self._asked and not _is_ready(node, pending)
            if (change := _change_for(node, pending, barred))
        ]
        if len(suited) + len(coming) + len(possible) < pending.query.num:
            return nodes
        missing = len(alike) * pending.query.num - len(coming) - sum(not it.grants for it in suited)
        idle = [(node, change) for node, change in possible if not (node.grants or node.holds)]
        for node, change in idle[: max(missing, 0)]:
            self._asked[node.name] = change
            self._tasks.start(self._ask(node.name, change))
            coming.append(node)
        if coming or (possible and len(suited) < pending.query.num):
            names = ", ".join(node.name for node in coming[:5])
            reason = f"waiting for {names or 'an idle node'} to retune"
            self.awaited |= dict.fromkeys((each.want.job for each in alike), reason)
        kept = {node.name for node in (*suited, *coming)}
        return [node for node in nodes if node.name not in kept]

    def _under_way(self, node: ServerRecord) -> Change | None:
        is_out = node.state in ("draining", "drained")
        shown = retuning_in(node.info.get("reason", "")) if is_out else None
        return self._asked.get(node.name) or (shown[:2] if shown and not shown[2] else None)

    async def _ask(self, name: str, change: Change) -> None:
        try:
            with suppress(OSError):  # it has just been taken, which will show in its record
                await self._mesh.call(name, Retune(*change))
        finally:
            del self._asked[name]


def _is_ready(node: ServerRecord, pending: PendingJob) -> bool:
    passes = all(term.holds(node.info) for term in pending.query.filters)
    return passes and node.state == "up" and not lack(node, pending.want)


def _change_for(node: ServerRecord, pending: PendingJob, barred: set[Change]) -> Change | None:
    """Only a parameter that the job names is changed for it."""
    named = {term.key for term in pending.query.filters}
    allowed = (it for it in retunings(node.info) if it[0] in named and it not in barred)
    return next((change for change in allowed if _serves(node, change, pending)), None)


def _serves(node: ServerRecord, change: Change, pending: PendingJob) -> bool:
    parameter, value = change
    info = node.info | {parameter: value, "state": "up"}
    if parameter == info.get("os_partition"):
        info["cpus"] = value
    return _is_ready(ServerRecord(node.name, info, facts=node.facts), pending)
