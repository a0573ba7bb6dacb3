"""Which placement policy is in force here, and asking it."""

import errno
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from uemfs.model.query import Query
from uemfs.model.record import Record
from uemfs.policies import plugins, ranking
from uemfs.policies.placement import Request
from uemfs.policies.ranking import DEFAULT, GROUP
from uemfs.registry.worker import START_TIMEOUT_S, PolicyFault, Worker
from uemfs.store.database import Database

log = logging.getLogger(__name__)


class Placement:
    def __init__(
        self, database: Database, worker: Worker, configured: str, modules: Mapping[str, Path]
    ) -> None:
        self._database, self._worker, self._modules = database, worker, modules
        self._configured = configured
        self._faults: dict[str, str] = {}  # of the policies that are set aside
        # A choice made at `policy/ctl` lasts until the configuration makes another.
        chosen, instead_of = database.setting("place", tuple[str, str], (configured, configured))
        self.name = chosen if instead_of == configured else configured
        self.check(configured)

    def check(self, name: str) -> None:
        try:
            if name != DEFAULT:  # listing the entry points is slow, and most daemons never need to
                plugins.check(GROUP, name, self._modules)
        except ValueError as error:
            raise OSError(errno.EINVAL, str(error)) from None

    def info(self) -> dict[str, str]:
        faults = "; ".join(f"{name}: {fault}" for name, fault in self._faults.items())
        names = ",".join(plugins.names(GROUP, self._modules))
        return {"place": self.name, "placements": names, "set_aside": faults}

    async def choose(self, name: str) -> None:
        self.check(name)
        try:
            if not plugins.is_built_in(GROUP, name, self._modules):
                await self._worker.close()  # so that a mended module is read anew
                await self._worker.call(
                    ranking.verify, name, self._modules, timeout_s=START_TIMEOUT_S
                )
        except PolicyFault as fault:
            raise OSError(errno.EINVAL, f"{name} cannot be used: {fault}") from None
        self._database.save("place", (name, self._configured))
        self._faults.pop(name, None)
        self.name = name

    async def rank(self, query: Query, user: str, nodes: Sequence[Record]) -> tuple[list[str], str]:
        """The names of the nodes to try, best first, and why."""
        name = query.choices.get("policy", self.name)
        app = query.choices.get("app", "")
        request = Request(user, query.terms, query.num, dict(query.amounts), query.time_s, app)
        arguments = self._modules, request, nodes, time.time()
        if name not in self._faults and not plugins.is_built_in(GROUP, name, self._modules):
            try:
                names, reason = await self._worker.call(ranking.rank, name, *arguments)
                return names, f"{name}: {reason}"
            except PolicyFault as fault:
                log.error("the policy %s is set aside for %s: %s", name, DEFAULT, fault)
                self._faults[name] = str(fault)
        if name in self._faults:
            names, reason = ranking.rank(DEFAULT, {}, *arguments[1:])
            return names, f"{DEFAULT}, since {name} is set aside: {reason}"
        names, reason = ranking.rank(name, *arguments)
        return names, f"{name}: {reason}"
