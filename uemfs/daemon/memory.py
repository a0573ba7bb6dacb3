"""Giving freed memory back to the system."""

import asyncio
import ctypes
import time

INTERVAL_S = 2.0
BUSY_S = 0.05  # of CPU time since the last trim


async def keep_heap_trim() -> None:
    """Network buffers leave holes in glibc's heap, which would otherwise stay resident."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # musl has none, and needs none
    trimmed_at = 0.0
    while trim:
        await asyncio.sleep(INTERVAL_S)
        if time.process_time() - trimmed_at > BUSY_S:
            trim(0)
            trimmed_at = time.process_time()
