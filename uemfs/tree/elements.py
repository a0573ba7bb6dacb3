"""What a search must know of arrays, since it finds only the elements that have jobs."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from uemfs.model.describe import Info
from uemfs.model.names import home_of, is_job_id, number_of
from uemfs.model.query import Terms, parse
from uemfs.peer.messages.home import GetInfo, JobPart
from uemfs.peer.pacing import in_slices
from uemfs.tree.user_session import UserSession


class PlaceInArray(NamedTuple):
    array: str
    task: str


def place_of(job: Info) -> PlaceInArray | None:
    array = job.get("array", "")
    is_element = "index" in job and is_job_id(array)  # or they are a user's tags
    return PlaceInArray(array, job["index"]) if is_element else None


async def replaced(places: Mapping[str, PlaceInArray]) -> set[str]:
    """Those of these jobs whose element has a later one among them, from a `requeue`."""
    latest: dict[PlaceInArray, str] = {}
    earlier = set()
    async for job, place in in_slices(list(places.items())):
        if (other := latest.setdefault(place, job)) != job:
            first, latest[place] = sorted((job, other), key=number_of)
            earlier.add(first)
    return earlier


async def matching_waiters(
    session: UserSession, arrays: Iterable[str], terms: Terms
) -> dict[str, int]:
    """How many elements wait, of each of these arrays whose waiting elements all match."""
    counts, searches = {}, parse(terms).searches
    for array in arrays:
        with suppress(FileNotFoundError):
            info = await session.ask(home_of(array), GetInfo(JobPart(array)))
            count = 0 if info["exit"] else int(info.get("tasks_waiting", 0))
            info |= {"id": "", "array": array, "index": "", "state": "queued", "started": ""}
            if count and "indexes" in info and all(it.holds(info) for it in searches):
                counts[array] = count
    return counts
