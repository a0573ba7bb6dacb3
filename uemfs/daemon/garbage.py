"""Keeping the garbage collector's pauses short, however many jobs there are.

A collection looks at every object that is not frozen, and 100,000 jobs have ten million. So what
survives a slow one is frozen. It is still freed when nothing refers to it, and cycles among it are
collected once the heap is small again.
"""

import asyncio
import gc
import sys
import time

THRESHOLDS = 20_000, 1, 1  # requests make many short-lived objects, and few cycles
SLOW_S = 0.02
SMALL_HEAP_BLOCKS = 600_000
INTERVAL_S = 1.0
BUSY_S = 0.3  # of CPU time since the last full collection


class Collector:
    def __init__(self) -> None:
        self._began = self._collected_at = 0.0
        self._has_large_heap_frozen = False
        gc.freeze()
        gc.set_threshold(*THRESHOLDS)
        gc.callbacks.append(self._watch)

    async def run(self) -> None:
        """Python counts objects made less objects freed, so a steady queue never sets it off."""
        while True:
            await asyncio.sleep(INTERVAL_S)
            if time.process_time() - self._collected_at > BUSY_S:
                if self._has_large_heap_frozen and sys.getallocatedblocks() < SMALL_HEAP_BLOCKS:
                    self._has_large_heap_frozen = False
                    gc.unfreeze()
                gc.collect()
                self._collected_at = time.process_time()

    def _watch(self, phase: str, details: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > SLOW_S:
            gc.freeze()
            self._has_large_heap_frozen |= sys.getallocatedblocks() > 2 * SMALL_HEAP_BLOCKS
