"""How many tasks to assign to each worker, and how many workers a list needs.

Besides one task for each slot, a worker gets a few ahead, so that no slot waits for the home. It
gets fewer as the list runs out, and they are recalled if another worker's slots would stand idle.
"""

from collections.abc import Callable, Sequence

from uemfs.jobs.tasks.state import WorkerState

AHEAD_S = 0.5  # of work
MAX_AHEAD = 4096


def shares(workers: Sequence[WorkerState], unassigned: int) -> list[int]:
    """How many more tasks to give to each."""
    given = []
    for worker in workers:
        given.append(min(worker.idle, unassigned))
        unassigned -= given[-1]
    fair = unassigned // (2 * len(workers) - 1)  # about half of it, unless there is only one
    for position, worker in enumerate(workers):
        ahead = min(_tasks_ahead(worker), fair)
        # Slots that began together end together, so each must have its next task at hand.
        if 2 * worker.surplus <= ahead or worker.surplus < min(ahead, worker.slots):
            given[position] += ahead - worker.surplus
    return given


def recalls(workers: Sequence[WorkerState]) -> list[int]:
    """How many tasks to take back from each, once there are none left to give."""
    counts = [0] * len(workers)
    wanted = sum(worker.idle for worker in workers)
    for position in sorted(range(len(workers)), key=lambda it: -workers[it].surplus):
        surplus = 0 if workers[position].recalling else workers[position].surplus
        counts[position] = max(min(surplus, wanted), surplus // 2) if wanted > 0 else 0
        wanted -= counts[position]
    return counts


def excess(
    workers: Sequence[WorkerState], least: int, most: int, must_go: Callable[[WorkerState], bool]
) -> list[WorkerState]:
    """Those that are to leave, though they may be busy. Only a ready worker can replace one."""
    ready = [worker for worker in reversed(workers) if worker.slots]
    if len(ready) <= least:
        return []
    ready.sort(key=lambda it: (not must_go(it), bool(it.assigned)))
    return ready[: max(len(ready) - most, min(sum(map(must_go, ready)), len(ready) - least))]


def has_work_for_more(workers: Sequence[WorkerState], waiting: int) -> bool:
    """Whether tasks would still wait once these have started all that they can."""
    return waiting > sum(worker.idle if worker.slots else 1 for worker in workers)


def spare(workers: Sequence[WorkerState], keep: int) -> list[WorkerState]:
    """Those that no task can move to, once none is left to give. At least `keep` remain."""
    if any(worker.surplus or worker.recalling for worker in workers):
        return []
    idle = [worker for worker in reversed(workers) if worker.slots and not worker.assigned]
    return idle[: max(sum(bool(worker.slots) for worker in workers) - keep, 0)]


def _tasks_ahead(worker: WorkerState) -> int:
    per_slot = max(1, AHEAD_S / worker.pace_s) if worker.pace_s else 1
    return min(int(worker.slots * per_slot), max(MAX_AHEAD, worker.slots))
