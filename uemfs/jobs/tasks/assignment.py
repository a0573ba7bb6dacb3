"""How many tasks each engine should hold.

Beyond one for each slot an engine holds a few in reserve, so that no slot waits for the home.
Reserves shrink as the list runs out, and are recalled for slots that would stand idle.
"""

from collections.abc import Sequence

from uemfs.jobs.tasks.state import Engine

RESERVE_S = 0.5  # of work
MAX_RESERVE = 4096


def shares(engines: Sequence[Engine], undrawn: int) -> list[int]:
    """How many more tasks to give to each."""
    given = []
    for engine in engines:
        given.append(min(engine.idle, undrawn))
        undrawn -= given[-1]
    fair = undrawn // (2 * len(engines) - 1)  # about half of it, unless there is only one
    for position, engine in enumerate(engines):
        reserve = min(_reserve(engine), fair)
        # Slots that began together end together, so each must have its next task at hand.
        if 2 * engine.surplus <= reserve or engine.surplus < min(reserve, engine.slots):
            given[position] += reserve - engine.surplus
    return given


def recalls(engines: Sequence[Engine]) -> list[int]:
    """How many tasks to take back from each, once there are none left to give."""
    counts = [0] * len(engines)
    wanted = sum(engine.idle for engine in engines)
    for position in sorted(range(len(engines)), key=lambda it: -engines[it].surplus):
        surplus = 0 if engines[position].recalling else engines[position].surplus
        counts[position] = max(min(surplus, wanted), surplus // 2) if wanted > 0 else 0
        wanted -= counts[position]
    return counts


def _reserve(engine: Engine) -> int:
    per_slot = max(1, RESERVE_S / engine.pace_s) if engine.pace_s else 1
    return min(int(engine.slots * per_slot), max(MAX_RESERVE, engine.slots))
