"""Directories whose path is a query: `proc/query`, `cloud`, `wait` and `queue`."""

import errno
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial

from uemfs.model.events import Mode
from uemfs.model.names import is_job_id
from uemfs.model.query import parse
from uemfs.model.terms import has_operator
from uemfs.ninep.files import Entry, File
from uemfs.peer.messages.registry import Feasible
from uemfs.tree.base import Directory, Files, no_such_file
from uemfs.tree.clone import CloneFile
from uemfs.tree.gathering import Gaps
from uemfs.tree.job import job_directory
from uemfs.tree.matches import Matches
from uemfs.tree.server import ServerDirectory, record_of
from uemfs.tree.set_files import SET_FILES
from uemfs.tree.submit import SubmitFile


class QueryDirectory(Directory):
    """A name in it is one of its files, a job id, a node's name or a term, in that order."""

    hidden = SET_FILES

    def __init__(self, matches: Matches) -> None:
        self.matches, self.session = matches, matches.session

    def files(self) -> Files:
        return self.matches.files()

    async def others(self) -> Iterable[Entry]:
        return await self.matches.entries()

    async def find(self, name: str) -> File:
        if name.startswith("."):
            raise no_such_file(name)
        if is_job_id(name):
            return await self.job(name)
        if record := await record_of(self.session, name):
            if await self.contains(record.name):
                return ServerDirectory(self.session, record.name, record.is_node)
            if record.is_node:
                raise OSError(errno.ENOENT, f"{record.name} does not satisfy the terms; see `why`")
        return await self.narrowed(self.matches.narrowed(name))

    async def walk_to_root(self, name: str) -> File:
        if not has_operator(name):
            return await self.walk(name)
        directory = copy(self)
        directory.matches = self.matches.narrowed(name)
        return directory

    async def job(self, job_id: str) -> File:
        return await job_directory(self.session, job_id)

    async def contains(self, server: str) -> bool:
        return bool(await self.matches.nodes(among=(server,)))

    async def narrowed(self, matches: Matches) -> File:
        raise NotImplementedError


class SearchDirectory(QueryDirectory):
    async def job(self, job_id: str) -> File:
        directory = await job_directory(self.session, job_id)
        info = await directory.ref.info()
        if not all(term.holds(info) for term in parse(self.matches.terms).searches):
            raise OSError(errno.ENOENT, f"{job_id} does not satisfy the terms; see proc/{job_id}")
        return directory

    async def narrowed(self, matches: Matches) -> File:
        await require_any(matches)
        return SearchDirectory(matches)


class ListingDirectory(SearchDirectory):
    """A search for programs. It may be empty, so that finding nothing adds no error, and a node's
    name or a job id is a term, so that `info` has one shape whatever a user asks for."""

    async def find(self, name: str) -> File:
        if name.startswith("."):
            raise no_such_file(name)
        return ListingDirectory(self.matches.narrowed(name))


class AllocationDirectory(QueryDirectory):
    def __init__(self, matches: Matches, allocation: Mode) -> None:
        super().__init__(matches)
        self._allocation = allocation

    def files(self) -> Files:
        clone = partial(CloneFile, self.session, self.matches.terms, self._allocation)
        return {"clone": clone, **super().files()}

    async def walk(self, name: str) -> File:
        if (self._allocation, name) in (("queue", ".submit"), ("wait", ".run")):
            return SubmitFile(self.session, self.matches.terms, is_held=name == ".run")
        return await super().walk(name)

    async def contains(self, server: str) -> bool:
        return bool(await replace(self.matches, sense="could").nodes(among=(server,)))

    async def narrowed(self, matches: Matches) -> File:
        if self._allocation == "cloud":
            await self.session.ask_here_first(Feasible(matches.terms))
        return AllocationDirectory(matches, self._allocation)


async def require_any(matches: Matches) -> None:
    if not await matches.exist(gaps := Gaps()):
        gaps.check()
        raise OSError(
            errno.ENOENT, f"no node or job satisfies {'/'.join(matches.terms)}; try fewer terms"
        )
