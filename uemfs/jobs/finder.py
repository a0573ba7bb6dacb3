"""Searching a home's jobs by their `info`."""

import asyncio
from contextlib import suppress

from uemfs.jobs.home import Home
from uemfs.model.names import number_of
from uemfs.model.query import parse
from uemfs.model.terms import Between, Term
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.registry import Standing
from uemfs.peer.messages.search import FindJobs
from uemfs.peer.requests import TOP

STANDING_TIMEOUT_S = 2.0
BREATH_JOBS = 500  # others get their turn after this many

_UNENDED = ("new", "queued", "running", "stopped")
_ENDINGS = ("done", "failed", "killed", "timeout", "lost")

Info = dict[str, str]


async def find_jobs(home: Home, request: FindJobs) -> list[Info]:
    terms, limit = parse(request.terms).searches, request.limit
    found: dict[str, Info] = {}

    def consider(infos: list[Info]) -> bool:
        """Whether that is enough."""
        found.update((it["id"], it) for it in infos if all(term.holds(it) for term in terms))
        return limit is not None and len(found) >= limit

    states = _admitted_states(terms)
    jobs = (it.job for it in home.active.values())
    active = [job for job in jobs if job.state.state in states and not job.state.released]
    is_enough = False
    for first in range(0, len(active), BREATH_JOBS):
        if is_enough := consider([job.info() for job in active[first : first + BREATH_JOBS]]):
            break
        await asyncio.sleep(0)
    if not is_enough and states.intersection(_ENDINGS):
        for infos in home.house.store.ended_infos(_earliest_end(terms)):
            if consider(infos):
                break
            await asyncio.sleep(0)
    infos = sorted(found.values(), key=lambda info: number_of(info["id"]))[:limit]
    if request.keys is None or "reason" in request.keys:
        await add_standing(home.house.mesh, infos)
    if request.keys is None:
        return infos
    return [{key: info[key] for key in request.keys if key in info} for info in infos]


async def add_standing(mesh: Mesh, infos: list[Info]) -> None:
    """Only the queue knows why a job waits."""
    if queued := {info["id"]: info for info in infos if info["state"] == "queued"}:
        with suppress(OSError):
            async with asyncio.timeout(STANDING_TIMEOUT_S):
                for job, standing in (await mesh.call(TOP, Standing(list(queued)))).items():
                    queued[job].update(standing)


def _admitted_states(terms: list[Term]) -> set[str]:
    on_state = [term for term in terms if term.key == "state" and term.text.lower() != "state"]
    return {it for it in _UNENDED + _ENDINGS if all(term.holds({"state": it}) for term in on_state)}


def _earliest_end(terms: list[Term]) -> float:
    bounds = (term.low for term in terms if isinstance(term, Between) and term.key == "ended")
    return max([0, *bounds]) - 1
