"""Erasing jobs once their time is up. Their ends are dated by a clock that can be set."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from uemfs.jobs.storage.store import JobStore

JUMP_S = 1.0
ERASE_INTERVAL_S = 60.0
ERASE_BATCH = 100


class Retention:
    def __init__(self, retention_s: float) -> None:
        self._retention_s = retention_s
        self._offset_s = math.inf  # of the wall clock from the monotonic one
        self._taken_at = 0.0

    def cutoff(self) -> float:
        """Unix time. A jump forward counts only once the jobs before it have had their time."""
        now = time.monotonic()
        offset_s = time.time() - now
        if offset_s < self._offset_s + JUMP_S or now > self._taken_at + self._retention_s:
            self._offset_s, self._taken_at = offset_s, now
        return now + self._offset_s - self._retention_s


async def erase_old_jobs(
    store: JobStore,
    retention_s: float,
    erase: Callable[[int], None],
    erase_unknown: Callable[[float], Awaitable[None]],
) -> None:
    """`erase` gets a stored job's number, and `erase_unknown` the cutoff for the other jobs."""
    retention = Retention(retention_s)
    while True:
        with suppress(OSError):  # a full disk; the next round may do better
            while numbers := store.ended_before(retention.cutoff(), ERASE_BATCH):
                for number in numbers:
                    erase(number)
                await asyncio.sleep(0.01)
                await store.database.checkpoints.wait()
            after = b""
            while after := store.environments.collect(after):
                await asyncio.sleep(0.01)
                await store.database.checkpoints.wait()
            await erase_unknown(retention.cutoff())
            store.database.restore_ballast()
        await asyncio.sleep(max(0.1, min(ERASE_INTERVAL_S, retention_s / 2)))
