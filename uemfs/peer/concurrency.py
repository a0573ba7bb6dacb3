"""Small tools for tasks that have an owner and wait to be told."""

import asyncio
import contextlib
import errno
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

PATIENCE_S = 5.0
RETRY_S = 0.2

T = TypeVar("T")

log = logging.getLogger(__name__)


class Tasks:
    """Owns tasks. Unlike in a TaskGroup, one that fails is logged and harms no other."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and task.exception():
            log.error("a task failed", exc_info=task.exception())

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)


class Changes:
    """Wakes those who wait for something about an object to become true."""

    __slots__ = ("_waiters",)

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def notify(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def next(self, timeout_s: float = math.inf) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(timeout_s, _wake, waiter) if timeout_s < math.inf else None
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            self._waiters.discard(waiter)
            if timer:
                timer.cancel()

    async def until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Whether the condition came true in time."""
        deadline = time.monotonic() + timeout_s
        while not condition():
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                return False
            await self.next(max(left_s, 0.001))
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def patiently(
    call: Callable[[], Awaitable[T]], patience_s: float = PATIENCE_S, may_block: bool = True
) -> T:
    """Repeat a call that is safe to repeat, for as long as its server may be restarting.

    Unless it may block, the time that a silent server takes to count as dead is part of that.
    """
    deadline, pause_s = math.inf if may_block else time.monotonic() + patience_s, RETRY_S / 4
    while True:
        began = time.monotonic()
        try:
            return await call()
        except OSError as error:
            now = time.monotonic()
            if may_block and (deadline == math.inf or now - began > patience_s):
                deadline = now + patience_s
            if error.errno != errno.EHOSTDOWN or now >= deadline:
                raise
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, 5 * RETRY_S, max(deadline - now, 0))


async def quietly(call: Awaitable[object]) -> None:
    """Make a call whose failure something else will mend."""
    with contextlib.suppress(OSError):
        await call
