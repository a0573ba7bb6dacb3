"""To a home, about all its jobs."""

from typing import NamedTuple

import msgspec

from uemfs.model.query import Terms
from uemfs.peer.requests import Request


class Position(NamedTuple):
    """The last job that a search has looked at. Those that have not ended come first."""

    ended: float | None = None
    number: int = 0


class Page(msgspec.Struct):
    infos: list[dict[str, str]]
    following: Position | None = None  # where the search goes on, if it does


class FindJobs(Request[Page | list[dict[str, str]]]):
    """The `info` of the jobs that satisfy the terms, or only some keys of it.

    A job that ends during the search may be on two pages. Release 0.1.0 has no pages: it asks with
    no position, and answers with one list, oldest first.
    """

    tag = "FindJobs"
    terms: Terms
    keys: tuple[str, ...] | None = None
    limit: int | None = None
    after: Position | None = None
