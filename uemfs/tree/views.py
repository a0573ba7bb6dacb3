"""`views/`: nodes and jobs, sorted into directories by the values of some keys; and `...`."""

import re
from collections.abc import Iterable
from functools import partial

from uemfs.model.query import path_element
from uemfs.model.terms import has_operator
from uemfs.model.units import quantity
from uemfs.ninep.files import Entry, File
from uemfs.peer.messages.registry import BUILT_IN_VIEWS, Values, Views
from uemfs.tree.base import Directory, Files, directories, no_such_file
from uemfs.tree.clone import CloneFile
from uemfs.tree.gathering import Gaps, listing
from uemfs.tree.job import JobDirectory
from uemfs.tree.matches import Matches
from uemfs.tree.queries import QueryDirectory, require_any
from uemfs.tree.server import ServerDirectory, record_of
from uemfs.tree.user_session import UserFile, UserSession

MAX_NAME_BYTES = 255

_VIEW_TERMS = {"phys": ("kind=node",), "net": ("kind=node",), "user": ("kind=job",)}

Keys = tuple[str, ...]


class ViewList(UserFile, Directory):
    async def find(self, name: str) -> File:
        name = name.lower()
        if name.startswith(".") or not (keys := (await _views(self._session)).get(name)):
            raise no_such_file(name)
        return await self.enter(name, keys)

    async def others(self) -> Iterable[Entry]:
        return directories(await _views(self._session))

    async def enter(self, view: str, keys: Keys) -> File:
        return ViewLevel(Matches(self._session, _VIEW_TERMS.get(view, ()), "search"), keys)


class ViewLevel(QueryDirectory):
    """It lists the values of its first key; with no key left, the nodes and jobs themselves."""

    hidden = QueryDirectory.hidden | {"clone"}

    def __init__(self, matches: Matches, keys: Keys) -> None:
        super().__init__(matches)
        self._keys = keys

    def files(self) -> Files:
        terms = self.matches.terms if self.matches.admits("node") else ()
        tests = tuple(term for term in terms if term != "kind=node")
        return {"clone": partial(CloneFile, self.session, tests), **super().files()}

    async def others(self) -> Iterable[Entry]:
        if not self._keys:
            return await super().others()
        key, values = self._keys[0], set()
        if self.matches.admits("node"):
            values.update(await self.session.ask_top(Values(self.matches.terms, key)))
        gaps = Gaps()
        await self.matches.jobs(gaps, lambda job: values.update(job.get(key, "").split(",")), key)
        return await listing(filter(_can_be_listed, sorted(map(path_element, values))), gaps)

    async def find(self, name: str) -> File:
        return await self._value(name) or await super().find(name)

    async def walk_to_root(self, name: str) -> File:
        """A value that has gone must not turn into a term, which others might satisfy."""
        if level := await self._value(name):
            return level
        if self._keys and not has_operator(name):
            raise no_such_file(name)
        return await super().walk_to_root(name)

    async def _value(self, name: str) -> File | None:
        if self._keys and _can_be_listed(name):
            matches = self.matches.narrowed(_exactly(self._keys[0], name))
            if await matches.exist(Gaps()):
                return ViewLevel(matches, self._keys[1:])
        return None

    async def narrowed(self, matches: Matches) -> File:
        await require_any(matches)
        return ViewLevel(matches, self._keys)


class OtherViews(ViewList):
    """`...`: a node or job, as each view has it. Where a view has no jobs, a job is its node."""

    def __init__(self, place: JobDirectory | ServerDirectory) -> None:
        super().__init__(place.ref.session if isinstance(place, JobDirectory) else place.session)
        self._place = place

    async def others(self) -> Iterable[Entry]:
        views = (await _views(self._session)).items()
        return directories([view for view, keys in views if await self._seen_in(view, keys)])

    async def enter(self, view: str, keys: Keys) -> File:
        if place := await self._seen_in(view, keys):
            return place
        raise no_such_file(view)

    async def _seen_in(self, view: str, keys: Keys) -> File | None:
        place, session = self._place, self._session
        if isinstance(place, JobDirectory):
            info = await place.ref.info()
            if _VIEW_TERMS.get(view) != ("kind=node",) and all(map(info.get, keys)):
                return place
            node = info["nodes"].partition(",")[0]
        else:
            node = place.name
        if view == "user":
            return ViewLevel(
                Matches(session, ("kind=job", _exactly("nodes", node)), "search"), keys
            )
        record = await record_of(session, node)
        is_in_view = record and all(map(record.info.get, keys))
        return ServerDirectory(session, node, is_node=True) if is_in_view else None


async def _views(session: UserSession) -> dict[str, Keys]:
    return {**BUILT_IN_VIEWS, **await session.ask_top(Views())}


def _can_be_listed(name: str) -> bool:
    fits = 0 < len(name.encode(errors="replace")) <= MAX_NAME_BYTES
    return fits and not name.startswith(".") and name.isprintable()


def _exactly(key: str, value: str) -> str:
    """A term that takes the value as it is, and not as a range, a list or an amount to reserve."""
    if quantity(value) is not None:
        return f"{key}={value}..{value}"
    if ".." in value or "," in value or value.startswith("="):
        return f"{key}~^{re.escape(value)}$"
    return f"{key}={value}"
