"""One wait on behalf of all who want the same answer."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from uemfs.peer.concurrency import Changes
from uemfs.peer.pacing import pacer_for

T = TypeVar("T")


@dataclass(slots=True)
class _SharedWait(Generic[T]):
    task: asyncio.Task[T]
    changes: Changes = field(default_factory=Changes)
    users: int = 0


class SharedWaits(Generic[T]):
    def __init__(self) -> None:
        self._waits: dict[Hashable, _SharedWait[T]] = {}

    async def result(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Begins `work` unless it is under way. It must not raise; the last to leave cancels it."""
        wait = self._waits.get(key)
        if not wait or wait.task.done():
            wait = self._waits[key] = _SharedWait(asyncio.create_task(_in_turn(work)))
            changes = wait.changes
            wait.task.add_done_callback(lambda _: changes.notify())
        wait.users += 1
        try:
            await wait.changes.until(wait.task.done)
            return wait.task.result()
        finally:
            wait.users -= 1
            if not wait.users:
                wait.task.cancel()
                if self._waits.get(key) is wait:
                    del self._waits[key]


async def _in_turn(work: Callable[[], Awaitable[T]]) -> T:
    await pacer_for("shared waits").turn()
    return await work()
