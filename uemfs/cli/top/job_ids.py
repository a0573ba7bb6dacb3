"""Which jobs there are. Listing them is costly for a server, so events keep the list current."""

import json
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, Literal, TypeVar

from uemfs.cli.ps_nodes import RECENT_S
from uemfs.client.cluster import Cluster
from uemfs.client.search import partly, search
from uemfs.model.names import is_job_id

BACKOFF_FACTOR = 100  # what took the servers a second is not asked again for 100
MAX_BACKOFF_S = 120.0
MAX_EVENTS = 100_000

Group = Literal["running", "waiting", "ended"]
STATES: dict[Group, tuple[str, ...]] = {
    "running": ("running", "stopped"),
    "waiting": ("queued", "new"),
    "ended": ("done", "failed", "killed", "timeout", "lost"),
}
_GROUP_OF = {state: group for group, states in STATES.items() for state in states}

T = TypeVar("T")


class RateLimitedQuery(Generic[T]):
    """The longer its answer takes, the longer it waits before it asks again."""

    def __init__(self, ask: Callable[[], T], backoff_factor: float = BACKOFF_FACTOR) -> None:
        self._ask, self._backoff_factor = ask, backoff_factor
        self.due = 0.0

    def answer(self) -> T | None:
        began = time.monotonic()
        if began < self.due:
            return None
        answer = self._ask()
        now = time.monotonic()
        self.due = now + min(self._backoff_factor * (now - began), MAX_BACKOFF_S)
        return answer


class JobIds:
    """The ids of the jobs that satisfy the terms, oldest first. Events may come from any thread."""

    def __init__(self, cluster: Cluster, terms: str) -> None:
        self.terms = terms
        self.groups: dict[Group, dict[str, None]] = {}  # each once it has been listed
        self._cluster = cluster
        self._events: deque[bytes] = deque(maxlen=MAX_EVENTS)
        self._missing: dict[Group, OSError | None] = {}
        self._listings = {group: self._listing(group) for group in STATES}

    @property
    def missing(self) -> OSError | None:
        """What the last listings lacked."""
        return next(filter(None, self._missing.values()), None)

    def add_events(self, lines: list[bytes]) -> None:
        self._events += lines

    def invalidate(self) -> None:
        """Have everything listed again."""
        for listing in self._listings.values():
            listing.due = 0.0

    def relist(self, group: Group) -> None:
        if (ids := self._listings[group].answer()) is not None:
            self.groups[group] = listed = dict.fromkeys(ids)
            for other in (it for it in self.groups.values() if it is not listed):
                for job in other.keys() & listed.keys():
                    del other[job]

    def apply_events(self) -> None:
        """An event from before a listing does no harm: the job's later ones follow it."""
        for _ in range(len(self._events)):
            event = json.loads(self._events.popleft())
            if event["event"] == "missed":
                self.invalidate()
            elif "job" in event:
                self.place(event["job"], event.get("state", ""))
            elif event["event"] == "down" or (self.missing and event["event"] != "tagged"):
                self.invalidate()  # a home may have gone, or come back

    def place(self, job: str, state: str) -> None:
        """Only a listing can tell whether a new job satisfies the terms."""
        group = self.groups.get(_GROUP_OF[state]) if state in _GROUP_OF else None
        if group is not None and job not in group and (self.drop(job) or not self.terms):
            group[job] = None

    def drop(self, job: str) -> bool:
        holders = [group for group in self.groups.values() if job in group]
        for group in holders:
            del group[job]
        return bool(holders)

    def _listing(self, group: Group) -> RateLimitedQuery[list[str]]:
        def ids() -> list[str]:
            recent = f"ended={int(time.time()) - RECENT_S}.." if group == "ended" else ""
            terms = "kind=job", f"state={','.join(STATES[group])}", recent, self.terms
            names, self._missing[group] = partly(lambda: search(self._cluster.ls, *terms))
            return list(filter(is_job_id, names))

        return RateLimitedQuery(ids)
