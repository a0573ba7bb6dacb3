"""The registry's parts, put together. A node has them too, for when it has no parent."""

import errno
from collections.abc import Callable
from pathlib import Path

from uemfs.peer.channel import Channel
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.registry import Forget
from uemfs.peer.messages.server import Forgotten
from uemfs.peer.profile import Profile
from uemfs.policies.settings import Settings
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.index import Index
from uemfs.registry.memory import Memory
from uemfs.registry.news import News
from uemfs.registry.scheduler import Scheduler
from uemfs.registry.search import Search
from uemfs.registry.views import ViewStore
from uemfs.store.database import Database


class Registry:
    def __init__(
        self, mesh: Mesh, profile: Profile, database: Database, state: Path, settings: Settings
    ) -> None:
        self.index = Index()
        self._memory = Memory(self.index, database, mesh.name)
        self.news = News(mesh, self.index, state)
        self.hierarchy = Hierarchy(mesh, self.index, self.news, profile)
        self.on_forget: list[Callable[[str], None]] = []
        self._scheduler = Scheduler(mesh, self.index, self.hierarchy, database, settings)
        Search(mesh, self.index)
        ViewStore(mesh, database)
        mesh.serve(Forget, self._forget)
        mesh.hear(Forgotten, self._hear_forgotten)

    async def close(self) -> None:
        await self._scheduler.close()
        self._memory.save()
        self.news.close()

    async def _forget(self, request: Forget, origin: Origin) -> None:
        origin.caller.require_admin("forget a server")
        record = self.index.records.get(request.name)
        if not record and request.name not in dict(self.hierarchy.ancestors):
            raise OSError(errno.ENOENT, f"no server is named {request.name!r}")
        if record and record.state != "down":
            raise OSError(errno.EBUSY, f"{request.name} is up; stop its daemon first")
        self.hierarchy.disown(request.name)
        self._give_up(Forgotten(request.name), None)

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
        self._memory.forget(note.name)
        for listener in self.on_forget:
            listener(note.name)
