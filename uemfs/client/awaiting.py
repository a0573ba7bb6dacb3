"""A blocking wait, for a coroutine."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from uemfs.client.background import in_background
from uemfs.ninep.blocking import Cancellation

T = TypeVar("T")


async def in_thread(wait: Callable[[Cancellation], T]) -> T:
    """The thread is its own, since long waits would fill the loop's pool. Cancelling ends it."""
    cancellation = Cancellation()
    try:
        return await asyncio.wrap_future(in_background(lambda: wait(cancellation)))
    finally:
        cancellation.cancel()
