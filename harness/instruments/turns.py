"""Logs each long turn of a daemon's event loop: when it began, and three measures of its length.

They are its CPU time; its wall time, less the time that it waited for a CPU; and its wall time.
A timer fires once in a turn at most, so the gap between two bounds the turns in it from above.
"""

import asyncio
import os
import sys
import time
from operator import sub

import uvloop

PERIOD_S = 0.005
LONG_S = 0.02

_SCHEDULING = os.open("/proc/thread-self/schedstat", os.O_RDONLY)


def _clocks() -> tuple[float, float, float]:
    waited_ns = int(os.pread(_SCHEDULING, 100, 0).split()[1])
    return time.time(), time.thread_time(), waited_ns / 1e9


def _tick(before: tuple[float, float, float]) -> None:
    now = _clocks()
    wall_s, cpu_s, waited_s = map(sub, now, before)
    if wall_s > LONG_S:
        print("long turn", before[0], cpu_s, wall_s - waited_s, wall_s, file=sys.stderr, flush=True)
    asyncio.get_running_loop().call_later(PERIOD_S, _tick, now)


def _run(main, run=uvloop.run):
    async def watched():
        _tick(_clocks())
        return await main

    return run(watched())


uvloop.run = _run
