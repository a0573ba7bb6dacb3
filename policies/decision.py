"""One decision for a live queue: what to start, what to hold, and why the rest waits."""

from math import inf
from operator import attrgetter
from typing import NamedTuple

from uemfs.policies.history import History
from uemfs.policies.machine import Machine
from uemfs.policies.settings import Settings

MAX_ESTIMATES = 50  # each costs a hold on top of all the earlier ones

HELD = "room is held for it"
PASSED_OVER = "it fits, but the discipline puts other jobs first"
BEHIND = "jobs ahead of it take or hold the free room"
NO_ROOM = "too little is free until running jobs end"


class Slot(NamedTuple):
    job: str  # its id
    start: float  # infinite for a hold that waits for a job with no limit
    nodes: tuple[str, ...]


class Decision(NamedTuple):
    starts: list[Slot]  # in the order chosen
    holds: list[Slot]  # these replace all earlier holds
    reasons: dict[str, str]  # for each job that still waits
    estimates: dict[str, float]  # of the start of the first few; only a hold is a promise


def decide(settings: Settings, now: float, machine: Machine, history: History) -> Decision:
    """Run the discipline on a fresh machine, which this uses up. All of it can be pickled."""
    waiting = machine.waiting
    had_room = {job.kind for job in machine.fitting(waiting.leaders)}
    settings.load().decide(now, waiting, machine, history, settings.parameters)
    starts = [Slot(job.id, now, machine.where(job)) for job in machine.started]
    holds = [Slot(job.id, start, machine.where(job)) for job, start in machine.holds.items()]

    fit = {job.kind for job in machine.fitting(waiting.leaders)}
    by_kind = dict.fromkeys(had_room, BEHIND) | dict.fromkeys(fit, PASSED_OVER)
    reasons = {job.id: by_kind.get(job.kind, NO_ROOM) for job in waiting}
    reasons |= {hold.job: HELD for hold in holds}

    for job in sorted(waiting, key=attrgetter("place"))[:MAX_ESTIMATES]:
        machine.hold(job)
    estimates = {job.id: start for job, start in machine.holds.items() if start < inf}
    return Decision(starts, holds, reasons, estimates)
