"""The tree as a confined certificate has it: one part, and the directories that lead there.

All is refused but what the two tables here allow. So a file or verb that is added to the tree
stays out of reach until it is added here too.
"""

import errno
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from uemfs.model.commands import Command
from uemfs.model.query import parse
from uemfs.model.terms import WordTerm
from uemfs.ninep.attach_name import ReadOnly, Wrapper, directory_at, names_in
from uemfs.ninep.files import DIRECTORY, Access, Entry, File, Handle
from uemfs.peer.identity import Identity
from uemfs.registry.matching import asks_for_registries
from uemfs.tree.base import Directory
from uemfs.tree.ctl import CtlHandle, RunCommand
from uemfs.tree.job import JobDirectory
from uemfs.tree.queries import ListingDirectory, QueryDirectory
from uemfs.tree.server import ServerDirectory


def _files(names: str) -> dict[str | type, str]:
    return dict.fromkeys(names.split(), "file")


# For each kind of directory, the kind of all that may be reached in it. What comes and goes is
# given by its class. A "file" can only be read, and a "ctl" takes only `VERBS`.
PLACES: dict[str, dict[str | type, str]] = {
    "top": {
        **_files("info status events history trace errors user"),
        **dict.fromkeys(("cloud", "wait", "queue"), "query"),
        "ctl": "ctl",
        "nodes": "nodes",
        "proc": "proc",
        "views": "views",
        JobDirectory: "job",
    },
    "nodes": {ServerDirectory: "node"},
    "proc": {"query": "query", ".query": "query", JobDirectory: "job"},
    "views": {QueryDirectory: "query"},
    "query": {
        **_files("info status jobs wait events"),  # `why` counts the nodes of the whole cluster
        "ctl": "ctl",
        QueryDirectory: "query",
        ServerDirectory: "node",
        JobDirectory: "job",
    },
    "node": {**_files("info status"), "ctl": "ctl", "proc": "jobs"},
    "jobs": {JobDirectory: "job"},  # those on one node, or the tasks of one job
    "job": {
        **_files("info status events wait stdout stderr script tasks results details failed"),
        "ctl": "ctl",
        "log": "log",
        "task": "jobs",
        JobDirectory: "job",
    },
    "log": _files("stdout stderr results details"),
}

# None of these starts work, gives input, adds resources or reaches past the ctl's job or node.
VERBS = (
    *("kill", "signal", "stop", "release", "tag", "untag"),
    *("drain", "resume", "reserve", "unreserve", "maxjobs", "halt"),
)

_ALWAYS_THERE = "errors", "user"


def confined(top: Directory, identity: Identity) -> File:
    root = _WayIn(_Confined(top, "top", identity.path), names_in(identity.path))
    return ReadOnly(root) if identity.is_read_only else root


def _outside(path: str, name: str) -> OSError:
    return OSError(
        errno.EACCES,
        f"{name[:80]!r} is out of reach: your certificate is confined to {path},"
        " where it can start no work and give no input",
    )


def _absent(name: str) -> OSError:
    """The same whether or not it exists outside."""
    return OSError(errno.ENOENT, f"there is no {name[:80]!r} in your part of the tree")


@dataclass(frozen=True)
class _QueryMatch:
    """A node or job, and the query through which it was reached."""

    query: QueryDirectory
    found: ServerDirectory | JobDirectory

    async def holds(self) -> bool:
        if isinstance(self.found, ServerDirectory):
            return await self.query.contains(self.found.name)
        if self.query.matches.sense != "search":
            return False
        info = await self.found.ref.info()
        return all(term.holds(info) for term in parse(self.query.matches.terms).searches)


class _Confined(Wrapper):
    def __init__(
        self,
        file: File,
        kind: str,
        path: str,
        query: QueryDirectory | None = None,
        match: _QueryMatch | None = None,
    ) -> None:
        """`query` is the last one in the certificate's `path`, if that has any."""
        super().__init__(file)
        self.kind, self.path, self.query, self._match = kind, path, query, match

    async def walk(self, name: str) -> "_Confined":
        return await self._step(name, self.file.walk)

    async def walk_to_root(self, name: str) -> "_Confined":
        return await self._step(name, self.file.walk_to_root)

    async def _step(self, name: str, walk: Callable[[str], Awaitable[File]]) -> "_Confined":
        assert isinstance(self.file, Directory)
        allowed, match = PLACES[self.kind], self._match
        await self._require_match()
        if name.lower() in self.file.files():
            if name.lower() not in allowed:
                raise _outside(self.path, name)
            return _Confined(await walk(name), allowed[name.lower()], self.path, self.query, match)
        try:
            found = await walk(name)
        except FileNotFoundError:
            raise _absent(name) from None
        kinds = [
            it for key, it in allowed.items() if isinstance(key, type) and isinstance(found, key)
        ]
        if not kinds or _has_registries(found):
            raise _absent(name)
        if isinstance(self.file, QueryDirectory) and isinstance(
            found, ServerDirectory | JobDirectory
        ):
            match = _QueryMatch(self.file, found)
            if not await match.holds():
                raise _absent(name)
        return _Confined(found, kinds[0], self.path, self.query, match)

    def shown(self, entry: Entry) -> Entry | None:
        is_fixed = entry.name in self._fixed_names
        return entry if not is_fixed or entry.name in PLACES[self.kind] else None

    async def entries(self) -> Sequence[Entry]:
        assert isinstance(self.file, Directory)
        await self._require_match()
        self._fixed_names = self.file.files().keys()
        return await super().entries()

    async def measure(self) -> int | None:
        await self._require_match()
        return await super().measure()

    async def size(self) -> int:
        await self._require_match()
        return await super().size()

    async def open(self, access: Access) -> Handle:
        if access.write and self.kind != "ctl":
            raise OSError(
                errno.EACCES, "a confined certificate can start no work and give no input"
            )
        await self._require_match()
        handle = await self.file.open(replace(access, consumes=False))
        return _ConfinedCtl(handle, partial(self._command, handle)) if access.write else handle

    async def _command(self, ctl: Handle, command: Command) -> None:
        _require_allowed(command, self.query)
        await self._require_match()
        arguments = (word.decode(errors="surrogateescape") for word in command.arguments)
        await ctl.write(json.dumps([command.verb, *arguments]).encode() + b"\n")

    async def _require_match(self) -> None:
        """A client may keep a fid after its node or job has left the part."""
        if self._match and not await self._match.holds():
            raise OSError(errno.ENOENT, "it is no longer in your part of the tree")


def _has_registries(file: File) -> bool:
    """A registry stands for all that is beneath it, and a further term must not bring one in."""
    if isinstance(file, QueryDirectory):
        return any(map(asks_for_registries, parse(file.matches.terms).searches))
    return isinstance(file, ServerDirectory) and not file.is_node


def _require_allowed(command: Command, query: QueryDirectory | None) -> None:
    if command.verb not in VERBS:
        fault = f"a confined certificate may not use `{command.verb[:40]}`"
        raise OSError(errno.EACCES, f"{fault}; it has only {', '.join(VERBS)}")
    if command.verb == "drain" and any(word.startswith("--") for word in command.words):
        raise OSError(errno.EACCES, "a confined certificate may drain, but not move jobs elsewhere")
    if command.verb in ("tag", "untag") and query:
        keys = {word.partition("=")[0].lower() for word in command.words}
        for term in parse(query.matches.terms).searches:
            if term.key in keys or isinstance(term, WordTerm):
                fault = f"this could move it out of your part of the tree, which needs {term.text}"
                raise OSError(errno.EACCES, fault)


class _ConfinedCtl(CtlHandle):
    """Only the commands that `run` lets through reach the real ctl, each as one whole line."""

    def __init__(self, ctl: Handle, run: RunCommand) -> None:
        super().__init__(run)
        self._ctl = ctl

    async def read(self, offset: int, count: int) -> bytes:
        return bytes(await self._ctl.read(offset, count))

    async def close(self, orderly: bool) -> None:
        try:
            await super().close(orderly)
        finally:
            await self._ctl.close(orderly)


class _WayIn(File):
    """A directory above the part. It has the next name on the way there, and little else."""

    mode = DIRECTORY

    def __init__(self, top: _Confined, part: Sequence[str], here: Sequence[str] = ()) -> None:
        self._top, self._part, self._here = top, part, list(here)

    async def walk(self, name: str) -> File:
        if not self._part:
            return await self._top.walk(name)
        there = [*self._here, name.lower()]
        if there == [it.lower() for it in self._part]:
            return await self._enter()
        if self._is_on_the_way(there) or there == ["proc"]:
            return _WayIn(self._top, self._part, there)
        if not self._here and name in _ALWAYS_THERE:
            return await self._top.walk(name)
        if self._here == ["proc"]:
            return await self._in_proc(name)
        raise _outside(self._top.path, name)

    walk_to_root = walk

    async def entries(self) -> Sequence[Entry]:
        if not self._part:
            return await self._top.entries()
        following = self._part[len(self._here) :][: self._is_on_the_way(self._here)]
        always = [it for it in await self._top.entries() if it.name == "errors" and not self._here]
        return [*(Entry(name, DIRECTORY) for name in following), *always]

    def _is_on_the_way(self, path: list[str]) -> bool:
        return path == [it.lower() for it in self._part[: len(path)]]

    async def _enter(self) -> _Confined:
        place, query = self._top, None
        for name in self._part:
            found = await directory_at(place, [name])
            assert isinstance(found, _Confined)
            place = found
            query = place.file if isinstance(place.file, QueryDirectory) else query
        place.query = query
        return place

    async def _in_proc(self, name: str) -> File:
        """`uem` finds jobs and nodes through `proc/.query` and `proc/ID`."""
        query = (await self._enter()).file
        if not isinstance(query, QueryDirectory) or query.matches.sense != "search":
            raise _outside(self._top.path, name)
        if name == ".query":
            return _Confined(ListingDirectory(query.matches), "query", self._top.path, query)
        if name.lower() in ("query", "clone"):
            raise _outside(self._top.path, name)
        found = (await (await self._top.walk("proc")).walk(name)).file
        if not isinstance(found, JobDirectory) or not await _QueryMatch(query, found).holds():
            raise _absent(name)
        return _Confined(found, "job", self._top.path, query, _QueryMatch(query, found))
