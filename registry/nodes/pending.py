"""Grants that have been asked of nodes, and may not show in their records yet."""

from collections.abc import Callable

from uemfs.model.record import ServerRecord
from uemfs.model.resources import Amounts, GrantSummary


class PendingGrants:
    def __init__(self, on_change: Callable[[str], None]) -> None:
        self.by_node: dict[str, dict[str, GrantSummary]] = {}  # and then by job
        self._on_change = on_change

    def add(self, name: str, job: str, grant: GrantSummary) -> None:
        self.by_node.setdefault(name, {})[job] = grant
        self._on_change(name)

    def discard(self, name: str, job: str) -> None:
        if (asked := self.by_node.get(name)) and asked.pop(job, None):
            if not asked:
                del self.by_node[name]
            self._on_change(name)

    def taken(self, node: ServerRecord, inside: str = "") -> Amounts:
        taken: Amounts = {}
        if asked := self.by_node.get(node.name):
            for job, grant in asked.items():
                if job not in node.grants and grant.inside == inside:
                    for counter, amount in grant.amounts.items():
                        taken[counter] = taken.get(counter, 0) + amount
        return taken

    def applied(self, node: ServerRecord) -> ServerRecord:
        """The node as a policy should see it, so that a burst of jobs is placed like a series."""
        if node.name not in self.by_node:
            return node
        info = dict(node.info)
        for counter, amount in self.taken(node).items():
            info[f"{counter}_free"] = str(node.free(counter) - amount)
        grants = self.by_node[node.name] | node.grants
        return ServerRecord(node.name, info, grants, node.holds, node.facts)
