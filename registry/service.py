"""The registry's parts, put together. A node has them too, for when it has no parent."""

import errno
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from uemfs.peer.channel import Channel
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.registry import Forget, WasForgotten
from uemfs.peer.messages.server import Forgotten
from uemfs.peer.own_record import OwnRecord
from uemfs.policies.settings import PolicySettings
from uemfs.registry.controls import Controls
from uemfs.registry.event_log import EventLog
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.index import Index
from uemfs.registry.known_servers import KnownServers
from uemfs.registry.placing.active_policy import ActivePolicy
from uemfs.registry.placing.apps import Apps
from uemfs.registry.placing.placer import Placer
from uemfs.registry.placing.reserver import Reserver
from uemfs.registry.placing.retuning import Retuner
from uemfs.registry.policy_process import PolicyProcess
from uemfs.registry.queue.discipline import ActiveDiscipline
from uemfs.registry.queue.holds import HoldGuard, QueueHolds
from uemfs.registry.queue.service import JobQueue
from uemfs.registry.queue.tuning import Tuning
from uemfs.registry.search import IndexSearch
from uemfs.registry.views import ViewStore
from uemfs.store.database import Database

if TYPE_CHECKING:
    from uemfs.registry.providers.service import Providers


class _Closable(Protocol):
    async def close(self) -> None: ...


class Registry:
    def __init__(
        self,
        mesh: Mesh,
        profile: OwnRecord,
        database: Database,
        state: Path,
        socket: Path,
        settings: PolicySettings,
        trace_quota: int,
    ) -> None:
        self.index = Index()
        self._memory = KnownServers(self.index, database, mesh.name)
        self.event_log = EventLog(mesh, self.index, state, trace_quota)
        self.hierarchy = Hierarchy(mesh, self.index, self.event_log, profile)
        self.on_forget: list[Callable[[Forgotten], None]] = []
        self.providers: Providers | None = None
        self._parts = self._start_scheduling(mesh, database, socket, settings)
        HoldGuard(mesh, profile, self.hierarchy)
        ViewStore(mesh, database)
        mesh.serve(Forget, self._forget)
        mesh.serve(WasForgotten, self._was_forgotten)
        mesh.hear(Forgotten, self._hear_forgotten)

    def write_off(self, name: str, why: str) -> None:
        """Forget a provided node that is down."""
        self._give_up(Forgotten(name, why), None)

    async def close(self) -> None:
        for part in self._parts:
            await part.close()
        self._memory.save()
        self.event_log.close()

    def _start_scheduling(
        self, mesh: Mesh, database: Database, socket: Path, settings: PolicySettings
    ) -> list[_Closable]:
        """What must be closed, in order."""
        index, hierarchy, worker = self.index, self.hierarchy, PolicyProcess()
        hierarchy.has_queues = bool(settings.queues or settings.prime)
        apps = Apps(index, self.event_log, settings.apps)
        placement = ActivePolicy(database, worker, apps, settings.place, settings.modules)
        placer, holds = Reserver(mesh, index, placement), QueueHolds(mesh, index, hierarchy)
        discipline = ActiveDiscipline(database, self.event_log, settings)
        retuner = Retuner(mesh, index, placer)
        queue = JobQueue(index, placer, discipline, holds, retuner)
        tuning = Tuning(database, self.event_log, index, discipline, socket)
        self.queue, self.placer = queue, placer
        IndexSearch(mesh, index, placement, lambda: self.providers)
        Placer(mesh, index, hierarchy, placement, placer, queue, lambda: self.providers)
        Controls(mesh, hierarchy, placement, queue, discipline, tuning, lambda: self.providers)
        return [tuning, queue, retuner, holds, discipline, placer, worker]

    async def _forget(self, request: Forget, origin: Origin) -> None:
        origin.caller.require_admin("forget a server")
        record = self.index.records.get(request.name)
        if not record and request.name not in dict(self.hierarchy.ancestors):
            raise OSError(errno.ENOENT, f"no server is named {request.name!r}")
        if record and record.state != "down":
            raise OSError(errno.EBUSY, f"{request.name} is up; stop its daemon first")
        self.hierarchy.disown(request.name)
        self._give_up(Forgotten(request.name), None)

    async def _was_forgotten(self, request: WasForgotten, origin: Origin) -> bool:
        return self._memory.was_forgotten(request.name)

    def _hear_forgotten(self, note: Forgotten, channel: Channel) -> None:
        neighbour = self.hierarchy.neighbours.get(channel.name)
        from_peer = neighbour and neighbour.channel is channel and neighbour.source.is_peer
        if channel is self.hierarchy.parent or from_peer:
            self._give_up(note, channel)

    def _give_up(self, note: Forgotten, came: Channel | None) -> None:
        record = self.index.records.get(note.name)
        if record and record.state != "down":
            return  # it has just come back
        self.hierarchy.flood(note, came)
        if record or not came:  # the others would never learn that it has come back
            self._memory.forget(note.name)
        for listener in self.on_forget:
            listener(note)
