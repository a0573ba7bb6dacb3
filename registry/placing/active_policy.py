"""Which placement policy is in force here, and asking it."""

import errno
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from uemfs.model.query import Query
from uemfs.model.record import ServerRecord
from uemfs.policies import plugins, ranking
from uemfs.policies.ranking import DEFAULT, GROUP, Ranking, Sorting
from uemfs.registry.placing.apps import Apps
from uemfs.registry.policy_process import START_TIMEOUT_S, PolicyFault, PolicyProcess
from uemfs.store.database import Database

log = logging.getLogger(__name__)


class ActivePolicy:
    def __init__(
        self,
        database: Database,
        worker: PolicyProcess,
        apps: Apps,
        configured: str,
        modules: Mapping[str, Path],
    ) -> None:
        self._database, self._worker, self._modules = database, worker, modules
        self._apps, self._configured = apps, configured
        self._faults: dict[str, str] = {}  # of the policies that are set aside
        # A choice made at `policy/ctl` lasts until the configuration makes another.
        chosen, instead_of = database.setting("place", tuple[str, str], (configured, configured))
        self.name = chosen if instead_of == configured else configured
        self.check(configured)

    @property
    def is_sites_own(self) -> bool:
        return self.name != DEFAULT and not plugins.is_built_in(GROUP, self.name, self._modules)

    def check(self, name: str) -> None:
        try:
            if name != DEFAULT:  # listing the entry points is slow, and most daemons never need to
                plugins.check(GROUP, name, self._modules)
        except ValueError as error:
            raise OSError(errno.EINVAL, str(error)) from None

    def info(self) -> dict[str, str]:
        faults = "; ".join(f"{name}: {fault}" for name, fault in self._faults.items())
        names = ",".join(plugins.choices(GROUP, self._modules))
        return {"place": self.name, "placements": names, "set_aside": faults}

    async def choose(self, name: str) -> None:
        self.check(name)
        try:
            if not plugins.is_built_in(GROUP, name, self._modules):
                await self._worker.close()  # so that a corrected module is read anew
                await self._worker.call(
                    ranking.verify, name, self._modules, timeout_s=START_TIMEOUT_S
                )
        except PolicyFault as fault:
            raise OSError(errno.EINVAL, f"{name} cannot be used: {fault}") from None
        self._database.save("place", (name, self._configured))
        self._faults.pop(name, None)
        self.name = name

    def sorting(self, query: Query) -> Sorting | None:
        """The order for that job, unless its policy must `rank` every node."""
        name = query.requests.get("policy", self.name)
        if query.app or not plugins.is_built_in(GROUP, name, self._modules):
            return None
        return ranking.sorting(name)

    async def rank(self, query: Query, user: str, nodes: Sequence[ServerRecord]) -> Ranking:
        name = query.requests.get("policy", self.name)
        cluster = await self._apps.cluster(query, nodes)
        arguments = self._modules, ranking.request_of(query, user), cluster, time.time()
        if name not in self._faults and not plugins.is_built_in(GROUP, name, self._modules):
            try:
                return _attributed(name, await self._worker.call(ranking.rank, name, *arguments))
            except PolicyFault as fault:
                log.error("the policy %s is set aside for %s: %s", name, DEFAULT, fault)
                self._faults[name] = str(fault)
        if name in self._faults:
            by_default = ranking.rank(DEFAULT, {}, *arguments[1:])
            return _attributed(f"{DEFAULT}, since {name} is set aside", by_default)
        return _attributed(name, ranking.rank(name, *arguments))

    async def advise(
        self, query: Query, user: str, nodes: Sequence[ServerRecord]
    ) -> tuple[list[str], str]:
        """For `why`: what the policy makes of these nodes, and a clause if it takes too few."""
        self.check(query.requests.get("policy", DEFAULT))
        names, reason, details = await self.rank(query, user, nodes)
        lines = [*details, f"{reason}: {','.join(names[: query.num]) or 'no node'}"]
        objection = f"; the policy takes {len(names) or 'none'} of the free nodes ({reason})"
        return lines, objection if len(names) < query.num <= len(nodes) else ""


def _attributed(policy: str, ranked: Ranking) -> Ranking:
    return ranked._replace(reason=f"{policy}: {ranked.reason}")
