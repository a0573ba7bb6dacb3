"""Keeping the garbage collector's pauses short, and giving freed memory back to the system.

A collection looks at every object that is not frozen, and 100,000 jobs have ten million. So what
survives a slow one is frozen. It is still freed when nothing refers to it. Cycles among it are
looked for only once the heap has grown far past what the present work explains.
"""

import asyncio
import ctypes
import gc
import sys
import time
from collections.abc import Callable

THRESHOLDS = 20_000, 1, 1  # requests make many short-lived objects, and few cycles
SLOW_S = 0.02
BLOCKS_PER_ITEM = 2000  # a job, a server or a call; ten times what one has
FADING = 0.99  # of their count at each collection, since those that have gone take a while to free
INTERVAL_S = 1.0
BUSY_S = 0.3  # of CPU time since the last full collection

TRIM_INTERVAL_S = 2.0
TRIM_BUSY_S = 0.05  # of CPU time since the last trim
LARGEST_BUFFER_BYTES = 8 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class GarbageCollector:
    def __init__(self) -> None:
        self._began, self._blocks_at_start = 0.0, sys.getallocatedblocks()
        gc.freeze()
        gc.set_threshold(*THRESHOLDS)
        gc.callbacks.append(self._watch)

    async def run(self, count_items: Callable[[], int]) -> None:
        try:
            await self._collect(count_items)
        finally:
            gc.disable()  # the daemon is stopping, and the tasks that it ends make much garbage

    async def _collect(self, count_items: Callable[[], int]) -> None:
        """Python counts objects made less objects freed, so a steady queue never triggers it."""
        collected_at, usual, items = 0.0, self._blocks_at_start, 0.0
        while True:
            await asyncio.sleep(INTERVAL_S)
            if time.process_time() - collected_at > BUSY_S:
                items = max(count_items(), FADING * items)
                explained = int(BLOCKS_PER_ITEM * items)
                if is_thorough := sys.getallocatedblocks() - explained > 2 * usual:
                    gc.unfreeze()
                gc.collect()
                if is_thorough:
                    usual = max(self._blocks_at_start, sys.getallocatedblocks() - explained)
                collected_at = time.process_time()

    def _watch(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > SLOW_S:
            gc.freeze()


async def trim_heap_forever() -> None:
    """Network buffers leave holes in glibc's heap, which would otherwise stay resident."""
    libc = ctypes.CDLL(None)
    trim = getattr(libc, "malloc_trim", None)  # musl has none, and needs none
    if trim:  # else bulk data faults in new pages for every message
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_BUFFER_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * LARGEST_BUFFER_BYTES)
    trimmed_at = 0.0
    while trim:
        await asyncio.sleep(TRIM_INTERVAL_S)
        if time.process_time() - trimmed_at > TRIM_BUSY_S:
            trim(0)
            trimmed_at = time.process_time()
