"""Answering questions about servers from the index."""

import errno
from itertools import islice
from operator import attrgetter

from uemfs.model.query import Query, Terms, parse
from uemfs.model.record import Record
from uemfs.model.tags import escape
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.registry import Explain, Feasible, Fetch, Homes, Select, Values
from uemfs.registry.explain import explain, never
from uemfs.registry.index import Index
from uemfs.registry.matching import servers_for
from uemfs.registry.placement import Placement


class Search:
    def __init__(self, mesh: Mesh, index: Index, placement: Placement) -> None:
        self._index, self._placement = index, placement
        mesh.serve(Select, self._select)
        mesh.serve(Fetch, self._fetch)
        mesh.serve(Values, self._values)
        mesh.serve(Feasible, self._feasible)
        mesh.serve(Explain, self._explain)
        mesh.serve(Homes, self._homes)

    def _parse(self, terms: Terms) -> Query:
        return parse(terms, self._index.counters)

    async def _select(self, request: Select, origin: Origin) -> list[str]:
        query = self._parse(request.terms)
        found = servers_for(self._index, query, request.sense, origin.caller.user)
        names = (record.name for record in found)
        if request.among is not None:
            names = (name for name in names if name in request.among)
        return sorted(islice(names, request.limit))

    async def _fetch(self, request: Fetch, origin: Origin) -> list[Record]:
        return list(filter(None, map(self._index.records.get, request.names)))

    async def _values(self, request: Values, origin: Origin) -> list[str]:
        found = servers_for(self._index, self._parse(request.terms), "search", origin.caller.user)
        texts = {record.info.get(request.key, "") for record in found}
        return sorted({value for text in texts for value in text.split(",")})

    async def _feasible(self, request: Feasible, origin: Origin) -> None:
        query, user = self._parse(request.terms), origin.caller.user
        enough = islice(servers_for(self._index, query, "could", user), query.num)
        if sum(1 for _ in enough) < query.num:
            raise OSError(
                errno.ENOENT,
                f"{never(self._index, query, user)}; ask for less,"
                " or use wait/ or queue/ if such nodes will join",
            )

    async def _explain(self, request: Explain, origin: Origin) -> str:
        query, user = self._parse(request.terms), origin.caller.user
        text = explain(self._index, query, request.sense, user)
        if query.app and request.sense != "search":
            nodes = sorted(servers_for(self._index, query, "can", user), key=attrgetter("name"))
            advice = await self._placement.advise(query, user, nodes) if nodes else []
            *tests, verdict = text.splitlines()
            text = "".join(f"{line}\n" for line in (*tests, *map(escape, advice), verdict))
        return text

    async def _homes(self, request: Homes, origin: Origin) -> list[str]:
        records = self._index.records.values()
        return sorted(it.name for it in records if it.facts.has_jobs and it.state != "down")
