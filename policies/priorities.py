"""`priority=`, which holds under every discipline because it decides what a discipline is shown.

Jobs that an admin has raised go before all others. Otherwise a job stands back while a higher one
waits: one of its own user's or, if an admin has lowered it, anyone's. Standing back is all that a
user's word can do, so it never takes a turn from another user.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile

from uemfs.policies.live_machine import LiveMachine
from uemfs.policies.waiting import Job, Waiting


def decide_by_priority(machine: LiveMachine, discipline: Callable[[Waiting], None]) -> None:
    if not machine.waiting.with_priority:
        return discipline(machine.waiting)
    _start_raised(machine)
    foremost = _Foremost(machine, among_fitting=False)
    _decide_until_done(machine, discipline, foremost)
    # The rest may use the room that is left, but must not delay the jobs that they stand behind.
    shown = set(foremost.leaders)
    if rest := machine.fitting(it for it in machine.waiting.leaders if it not in shown):
        firsts = {job.user: job for job in reversed(foremost.leaders)}
        for job in dict.fromkeys(firsts.get(it.user, foremost.leaders[0]) for it in rest):
            if job in machine.holds and machine.holds[job] > machine.earliest(job):
                del machine.holds[job]  # the discipline has promised it only a later time
            if not machine.fits(job):
                machine.hold(job)
        _decide_until_done(machine, discipline, _Foremost(machine, among_fitting=True))
    return None


def _start_raised(machine: LiveMachine) -> None:
    """As EASY backfilling would, if only they waited."""
    leaders = machine.waiting.leaders
    while leaders and leaders[0].rank[0] > 0 and machine.start(leaders[0]):
        pass
    if leaders and leaders[0].rank[0] > 0:
        machine.hold(leaders[0])
        while passing := machine.first_fitting(takewhile(lambda it: it.rank[0] > 0, leaders)):
            machine.start(passing)


def _decide_until_done(
    machine: LiveMachine, discipline: Callable[[Waiting], None], shown: Waiting
) -> None:
    """A start may bring out jobs that stood back, which a discipline need not notice."""
    started = -1
    while started < (started := len(machine.started)):
        discipline(shown)


class _Foremost(Waiting):
    """The machine's waiting jobs, without those that stand back. It follows the starts."""

    def __init__(self, machine: LiveMachine, among_fitting: bool) -> None:
        """With `among_fitting`, a job stands back only for one that could start now."""
        self._machine, self._all, self._among_fitting = machine, machine.waiting, among_fitting
        self._moment = (-1, -1)
        self._leaders: list[Job] = []

    @property
    def leaders(self) -> list[Job]:  # type: ignore[override]
        machine, leaders = self._machine, self._all.leaders
        if self._moment != (moment := (len(machine.started), len(machine.holds))):
            machine.count_effort(len(leaders))
            highest: dict[str, tuple[int, int]] = {}
            for job in machine.fitting(leaders) if self._among_fitting else leaders:
                highest[job.user] = max(job.rank, highest.get(job.user, job.rank))
            least = min(0, max((rank[0] for rank in highest.values()), default=0))
            self._moment = moment
            self._leaders = [
                it for it in leaders if it.rank[0] >= least and it.rank >= highest.get(it.user, ())
            ]
        return self._leaders

    def __iter__(self) -> Iterator[Job]:
        kinds = {job.kind for job in self.leaders}
        return iter([job for job in self._all if job.kind in kinds])

    def __len__(self) -> int:
        return sum(self._all.count(job.kind) for job in self.leaders)

    def __contains__(self, job: Job) -> bool:
        return job in self._all and self.count(job.kind) > 0

    def leader(self, kind: str) -> Job | None:
        return self._all.leader(kind) if self.count(kind) else None

    def count(self, kind: str) -> int:
        return self._all.count(kind) if any(it.kind == kind for it in self.leaders) else 0
