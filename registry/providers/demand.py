"""Which waiting jobs the nodes that are here or on their way have room for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from uemfs.model.record import ServerRecord
from uemfs.registry.matching import could_hold
from uemfs.registry.placing.reserver import PendingJob
from uemfs.registry.providers.lifecycle import AllocationLifecycle


@dataclass(eq=False)
class Capacity:
    record: ServerRecord
    allocation: AllocationLifecycle | None = None
    is_coming: bool = False  # the record is only what is expected
    taken: Counter[str] = field(default_factory=Counter)

    def holds(self, pending: PendingJob, now: float) -> int:
        """How many more such jobs fit, at least."""
        record, want = self.record, pending.want
        if record.obstacle(want, now, self.taken):
            return 0
        for term in pending.query.filters:  # what a node measures is unknown until it comes
            if not (could_hold(term, record) if self.is_coming else term.holds(record.info)):
                return 0
        share = record.share(want).items()
        return max(1, min((record.free(key) - self.taken[key]) // it for key, it in share if it))

    def take(self, pending: PendingJob, jobs: int) -> None:
        self.taken.update({key: jobs * it for key, it in self.record.share(pending.want).items()})


class UnplacedJobs:
    """Jobs that are alike, which are fitted into the capacity as far as it goes."""

    def __init__(self, alike: list[PendingJob], now: float) -> None:
        self.pending, self.left, self._now = alike[0], len(alike), now
        self.used: list[tuple[int, list[Capacity]]] = []  # how many of the jobs, in turn, and where
        self.spare: list[Capacity] = []  # too few for one more

    def fit_into(self, rooms: Iterable[Capacity]) -> None:
        pending, num = self.pending, self.pending.query.num
        for room in rooms:
            if not self.left:
                return
            if room.holds(pending, self._now):
                self.spare.append(room)
            while self.left and len(self.spare) == num:
                jobs = min(self.left, *(it.holds(pending, self._now) for it in self.spare))
                for each in self.spare:
                    each.take(pending, jobs)
                self.left -= jobs
                self.used.append((jobs, self.spare))
                self.spare = [it for it in self.spare if it.holds(pending, self._now)]
