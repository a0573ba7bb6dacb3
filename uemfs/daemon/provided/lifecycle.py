"""A provided node joins, runs until it must leave, and then uploads its output."""

import asyncio
import errno
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from uemfs.daemon.draining import Draining
from uemfs.daemon.provided.output_archive import upload_output
from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.node.service import NodeService
from uemfs.peer import uptime
from uemfs.peer.concurrency import Changes, quietly
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.provided import Leave, NodeLeft
from uemfs.registry.hierarchy import Hierarchy

JOIN_S = 60.0
LAST_WAIT_S = 5.0  # for a daemon that must leave before it has joined
ALONE_S = 600.0  # without a registry and without work
MAX_LOG_BYTES = 16 << 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProvidedConfig:
    registry: str
    ends: float  # on the monotonic clock
    on_sigterm: str
    log: Path
    on_join: Callable[[], None] = lambda: None
    is_over: bool = False  # an earlier daemon died, and this one is only to end its jobs


class ProvidedLifecycle:
    def __init__(
        self,
        provided: ProvidedConfig,
        mesh: Mesh,
        hierarchy: Hierarchy,
        node: NodeService,
        home: Home,
        draining: Draining,
        state: Path,
    ) -> None:
        self._provided, self._mesh, self._hierarchy = provided, mesh, hierarchy
        self._node, self._home, self._draining, self._state = node, home, draining, state
        self._order: Leave | None = None
        self._is_planned = True
        self._changes = Changes()
        hierarchy.on_lineage.append(self._changes.notify)
        if provided.is_over:
            self.evict("its daemon died")

    def evict(self, why: str) -> None:
        if not self._order or self._order.if_idle:
            self._order, self._is_planned = Leave(why, if_idle=False), False
            self._node.availability.refuse_all(why)
            self._changes.notify()

    async def run(self) -> None:
        """Returns when the daemon is to end. Raises OSError if it never joins."""
        if not await self._changes.until(lambda: self._hierarchy.parent or self._order, JOIN_S):
            raise OSError(
                errno.ETIMEDOUT, f"{self._mesh.name} could not join: {self._log()[-300:]}"
            )
        await self._changes.until(lambda: self._hierarchy.parent, LAST_WAIT_S)
        self._provided.on_join()
        while True:
            order = await self._await_order()
            if not order.if_idle:
                why = f"its node {self._mesh.name} had to go: {order.why}"
                own = list(self._home.unended())
                for job in own:  # so that `history` tells of them, wherever they run or wait
                    with suppress(OSError):
                        why_job = f"its home {self._mesh.name} had to go: {order.why}"
                        job.abort("lost" if order.evict else "killed", why_job, final=True)
                await self._node.halt(why if order.evict else "")
                with suppress(TimeoutError):
                    async with asyncio.timeout(LAST_WAIT_S):
                        for job in own:
                            await job.changes.until(partial(_is_over, job))
            try:
                if self._hierarchy.parent:
                    await upload_output(
                        self._mesh, self._provided.registry, self._node, self._state
                    )
                elif order.if_idle:
                    raise OSError(errno.EHOSTDOWN, "its registry is away")
            except OSError as error:
                log.warning("its jobs' output could not be handed over: %s", error.strerror)
                if order.if_idle:
                    self._cancel_leaving(order)
                    continue
            message = NodeLeft(order.why, self._is_planned, self._log())
            return await quietly(self._mesh.call(self._provided.registry, message))

    def _cancel_leaving(self, order: Leave) -> None:
        if self._order is order:
            self._order = None
            self._node.availability.refuse_all("")

    async def _await_order(self) -> Leave:
        alone_since = math.inf
        while not self._order:
            now = time.monotonic()
            is_alone = not self._hierarchy.parent
            alone_since = min(alone_since, uptime.now()) if is_alone else math.inf
            if now >= self._provided.ends:
                self._order = Leave("its allocation's time ran out", if_idle=False)
            elif uptime.now() >= alone_since + ALONE_S and not self._node.grants.resources.grants:
                self._order = Leave("its registry was away", if_idle=False)
            else:
                await self._changes.next(
                    min(self._provided.ends - now, ALONE_S if is_alone else 86400)
                )
        return self._order

    async def leave(self, order: Leave, origin: Origin) -> None:
        if origin.server != self._provided.registry:
            raise OSError(errno.EPERM, f"only {self._provided.registry} may send this node away")
        if order.if_idle and self._draining.is_needed():
            raise OSError(errno.EBUSY, f"{self._mesh.name} is not idle")
        if not self._order or (self._order.if_idle and not order.if_idle):
            self._order = order
            self._node.availability.refuse_all(f"leaving: {order.why}")
            self._changes.notify()

    def _log(self) -> str:
        try:
            with self._provided.log.open("rb") as file:
                file.seek(max(0, file.seek(0, 2) - MAX_LOG_BYTES))
                return file.read().decode(errors="replace").strip()
        except OSError:
            return ""


def _is_over(job: HomeJob) -> bool:
    return bool(job.state.outcome) or job.is_erased
