"""One decision for a live queue, and what it means for the jobs that still wait."""

from heapq import nsmallest
from operator import attrgetter
from typing import NamedTuple

from uemfs.policies import plugins
from uemfs.policies.history import History
from uemfs.policies.live_machine import Holds, LiveMachine, Step
from uemfs.policies.machine import SOME_DAY
from uemfs.policies.priorities import decide_by_priority
from uemfs.policies.settings import PolicySettings
from uemfs.policies.waiting import Waiting

HOW_TO_START = "a job starts only if `decide` calls machine.start(job)"


class Decision(NamedTuple):
    steps: list[Step]  # the jobs to start, each after the holds that bind it
    holds: Holds  # all of them; these replace the earlier ones
    effort: int = 0
    is_cut_short: bool = False  # by the machine's `most_starts`, so the holds mean nothing


def decide(settings: PolicySettings, machine: LiveMachine, history: History) -> Decision:
    """Run the discipline on a fresh machine, which this uses up. All of it can be pickled."""
    module = settings.load()

    def discipline(waiting: Waiting) -> None:
        module.decide(machine.now, waiting, machine, history, settings.parameters)

    try:
        decide_by_priority(machine, discipline)
    except Exception as error:
        raise ValueError(plugins.fault(error, module.__file__)) from error
    is_cut_short = len(machine.started) >= machine.most_starts
    return Decision(machine.steps, machine.promised, machine.effort, is_cut_short)


def estimate(machine: LiveMachine, holds: Holds, count: int) -> dict[str, float]:
    """When the first jobs would start, if each took its turn and ran to its limit."""
    machine.apply_holds(holds)
    starts = {hold.job: hold.start for on_node in holds.values() for hold in on_node}
    for job in nsmallest(count, machine.waiting, key=attrgetter("place")):
        if job.id not in starts:
            starts[job.id] = machine.hold(job)
    return {job: start for job, start in starts.items() if start < SOME_DAY}
