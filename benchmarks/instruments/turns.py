"""Logs each long turn of a daemon's event loop: when it began, its wall time and its CPU time.

A timer fires once in a turn at most, so the gap between two bounds the turns in it from above.
"""

import asyncio
import sys
import time

import uvloop

PERIOD_S = 0.005
LONG_S = 0.02


def _tick(began: float, cpu_before: float) -> None:
    wall_s, cpu_s = time.time() - began, time.thread_time() - cpu_before
    if wall_s > LONG_S:
        print(f"long turn {began} {wall_s} {cpu_s}", file=sys.stderr, flush=True)
    asyncio.get_running_loop().call_later(PERIOD_S, _tick, time.time(), time.thread_time())


def _run(main, run=uvloop.run):
    async def watched():
        _tick(time.time(), time.thread_time())
        return await main

    return run(watched())


uvloop.run = _run
