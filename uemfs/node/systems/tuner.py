"""Keeping what the node offers in step with its system, and changing that system on request."""

import asyncio
import errno
import logging
from collections.abc import Callable, Mapping

from uemfs.model.resources import Amounts
from uemfs.model.systems import retuning_in, retuning_reason, retunings
from uemfs.model.tags import comparable
from uemfs.node.grants.availability import Availability
from uemfs.node.grants.resources import NodeResources
from uemfs.node.systems.noise import Noise
from uemfs.node.systems.system import Setup, System
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.node import Retune
from uemfs.peer.own_record import OwnRecord

log = logging.getLogger(__name__)


class OsTuner:
    def __init__(
        self,
        own_record: OwnRecord,
        system: System,
        resources: NodeResources,
        availability: Availability,
        show: Callable[[Mapping[str, str]], None],
    ) -> None:
        self.noise = Noise(own_record, system, resources)
        self._own_record, self._system, self._resources = own_record, system, resources
        self._availability, self._show = availability, show
        self._linux_totals: Amounts = {key: own_record.record.total(key) for key in ("cpus", "mem")}
        self._tasks = TaskSet()
        self._work: asyncio.Task[None] | None = None
        self._apply(system.setup)
        if (earlier := retuning_in(availability.drain)) and not earlier[2]:
            availability.set_drain(retuning_reason(*earlier[:2], "the daemon ended meanwhile"))

    async def close(self) -> None:
        await self._tasks.close()

    async def until_idle(self) -> None:
        """No CPU may be granted while the list of them could change."""
        while self._is_working and self._own_record.record.state == "up":
            assert self._work
            await asyncio.wait([self._work])

    def look_again(self) -> None:
        """An admin may have changed the system while the node was drained."""
        if not self._is_working and not self._resources.grants:
            self._work = self._tasks.start(self._examine())

    async def retune(self, request: Retune, origin: Origin) -> None:
        record, name, value = self._own_record.record, request.parameter, request.value
        if (name, value) not in retunings(record.info):
            raise OSError(errno.EACCES, f"{record.name} does not allow {name}={value}")
        if self._is_working or self._resources.grants or record.holds or record.state != "up":
            raise OSError(errno.EBUSY, f"{record.name} is not idle")
        # A real drain, so that a daemon that dies in the middle offers no half-made partition.
        reason = retuning_reason(name, value)
        self._availability.set_drain(reason)
        self._work = self._tasks.start(self._retune(name, value, reason))

    @property
    def _is_working(self) -> bool:
        return self._work is not None and not self._work.done()

    async def _retune(self, name: str, value: str, reason: str) -> None:
        log.info("%s", reason)
        await self.noise.give_way()
        try:
            await asyncio.to_thread(self._system.change, name, value)
            fault = ""
        except OSError as error:
            fault = str(error.strerror)
        await self._examine()
        found = self._system.setup.parameters.get(name, "")
        if not fault and comparable(name, found) != comparable(name, value):
            fault = f"its command succeeded, yet {name} is {found or 'gone'}"
        if fault:
            log.error("%s failed: %s", reason, fault)
            self._availability.set_drain(retuning_reason(name, value, fault))
        elif self._availability.drain == reason:  # else an admin has drained it meanwhile
            self._availability.set_drain("")

    async def _examine(self) -> None:
        setup = await asyncio.to_thread(self._system.examine)
        if setup != self._system.setup:
            self.noise.forget()
            self._apply(setup)

    def _apply(self, setup: Setup) -> None:
        self._system.setup = setup
        self._resources.resize(self._linux_totals | setup.totals)
        self._show(setup.info)
        self._availability.set_fault(setup.fault)
        if setup.fault:
            log.error("no job can run: %s", setup.fault)
