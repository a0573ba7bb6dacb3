"""The top of the tree."""

import errno
from collections.abc import Iterable, Sequence
from functools import partial

from uemfs.model.events import Mode
from uemfs.model.names import is_job_id
from uemfs.ninep.files import READ_WRITE, Access, Entry, File, Handle
from uemfs.peer.link import AcceptedLink
from uemfs.tree import reports
from uemfs.tree.clone import Clone
from uemfs.tree.history import History, Trace
from uemfs.tree.job import job_directory
from uemfs.tree.kinds import Directory, Folder, Makers, Text
from uemfs.tree.loans import Loans
from uemfs.tree.matches import Matches
from uemfs.tree.queries import AllocationDirectory, ListingDirectory, SearchDirectory
from uemfs.tree.server import Nodes, ServerDirectory
from uemfs.tree.views import ViewList
from uemfs.tree.visit import Visit

_ALLOCATIONS: tuple[Mode, ...] = "cloud", "wait", "queue"


class Tree:
    """What one attach sees."""

    def __init__(self, visit: Visit, ids: tuple[int, int]) -> None:
        self.user, self.ids = visit.caller.user, ids
        self.root = Root(visit)
        self._errors = visit.host.errors

    def failed(self, action: str, path: Sequence[str], error: OSError) -> None:
        self._errors.note(self.user, action, path, error)


class Root(ServerDirectory):
    hidden = frozenset({"loans", "peer"})

    def __init__(self, visit: Visit) -> None:
        super().__init__(visit, visit.server, is_node=False)
        everything = Matches(visit, (), "can")
        self._files: Makers = {
            **super().files(),
            "events": partial(reports.Events, visit),
            "history": partial(History, visit),
            "trace": partial(Trace, visit),
            "blocked": partial(Text, partial(reports.blocked, visit)),
            "errors": partial(Text, self._errors),
            "nodes": partial(Nodes, visit),
            "proc": partial(Proc, visit),
            **{mode: partial(AllocationDirectory, everything, mode) for mode in _ALLOCATIONS},
            "views": partial(ViewList, visit),
            "loans": partial(Loans, visit),
            "peer": partial(Folder, {"link": partial(_LinkFile, visit)}),
        }

    def files(self) -> Makers:
        return self._files

    async def _errors(self) -> str:
        return self.visit.host.errors.text(self.visit.caller.user)


class Proc(Directory):
    hidden = frozenset({".query"})

    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    def files(self) -> Makers:
        return {
            "clone": partial(Clone, self._visit, beneath=self._visit.server),
            "query": lambda: SearchDirectory(Matches(self._visit, (), "search")),
            ".query": lambda: ListingDirectory(Matches(self._visit, (), "search")),
        }

    async def find(self, name: str) -> File:
        return await (job_directory(self._visit, name) if is_job_id(name) else super().find(name))

    async def others(self) -> Iterable[Entry]:
        return await Matches(self._visit, (), "search").job_entries()


class _LinkFile(File):
    mode = READ_WRITE

    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    async def open(self, access: Access) -> Handle:
        identity = self._visit.identity
        if not identity or not identity.is_server:
            raise OSError(errno.EACCES, "peer/ is for daemons, which show a certificate for it")
        link = AcceptedLink(identity)
        self._visit.host.mesh.adopt(link)
        return _LinkHandle(link)


class _LinkHandle(Handle):
    def __init__(self, link: AcceptedLink) -> None:
        self._link = link

    async def read(self, offset: int, count: int) -> memoryview:
        return await self._link.read(count)

    async def write(self, data: bytes) -> None:
        self._link.write(data)

    async def close(self, orderly: bool) -> None:
        self._link.close("it hung up")
