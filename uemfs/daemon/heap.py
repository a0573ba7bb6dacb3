"""Giving freed memory back to the system."""

import asyncio
import ctypes
import time

INTERVAL_S = 2.0
BUSY_S = 0.05  # of CPU time since the last trim
LARGEST_BUFFER_BYTES = 8 << 20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


async def keep_heap_trim() -> None:
    """Network buffers leave holes in glibc's heap, which would otherwise stay resident."""
    libc = ctypes.CDLL(None)
    trim = getattr(libc, "malloc_trim", None)  # musl has none, and needs none
    if trim:  # else bulk data faults in new pages for every message
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_BUFFER_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * LARGEST_BUFFER_BYTES)
    trimmed_at = 0.0
    while trim:
        await asyncio.sleep(INTERVAL_S)
        if time.process_time() - trimmed_at > BUSY_S:
            trim(0)
            trimmed_at = time.process_time()
