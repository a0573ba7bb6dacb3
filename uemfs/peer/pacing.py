"""Spreading work over turns of the event loop, so that none of them takes long."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar

CALLS_PER_TURN = 16
SLICE_S = 0.005
MAX_KINDS = 1024

T = TypeVar("T")


class Pacer:
    """For starting or waking many tasks: makes calls in order, and only a few in each turn."""

    __slots__ = ("_backlog", "_made")

    def __init__(self) -> None:
        self._backlog: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._made = 0  # in this turn

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """At once, unless this turn has had its share."""
        if self._backlog or self._made >= CALLS_PER_TURN:
            self._backlog.append((function, arguments))
        else:
            self._make(function, arguments)

    async def turn(self) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self.call(wake, waiter)
        await waiter

    def _make(self, function: Callable[..., object], arguments: tuple[object, ...]) -> None:
        if not self._made:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._made += 1
        function(*arguments)

    def _next_turn(self) -> None:
        self._made = 0
        while self._backlog and self._made < CALLS_PER_TURN:
            self._make(*self._backlog.popleft())


def pacer_for(kind: str) -> Pacer:
    """Each kind of work has its own, so that a flood of one kind delays no other."""
    return _pacer(asyncio.get_running_loop(), kind)


@lru_cache(MAX_KINDS)
def _pacer(loop: asyncio.AbstractEventLoop, kind: str) -> Pacer:
    return Pacer()


def call_each(function: Callable[[T], object], items: Iterable[T]) -> None:
    """For a few items it has been done on return; for many, it goes on in later turns."""
    if left := list(items):
        _call_some(function, left, 0)


def _call_some(function: Callable[[T], object], items: list[Any], first: int) -> None:
    stop = first + CALLS_PER_TURN
    some = items[first:stop]
    if stop < len(items):
        items[first:stop] = [None] * CALLS_PER_TURN  # or all would be freed in the last turn
        asyncio.get_running_loop().call_soon(_call_some, function, items, stop)
    for item in some:
        function(item)


def wake(waiter: asyncio.Future[T | None], result: T | None = None) -> None:
    if not waiter.done():
        waiter.set_result(result)


class Slices:
    """For one task with much to do. The tasks that pause in one turn share the next slice."""

    _paused = 0

    def __init__(self) -> None:
        self._ends = time.perf_counter() + SLICE_S

    async def pause_if_due(self) -> None:
        if time.perf_counter() >= self._ends:
            Slices._paused += 1
            try:
                await asyncio.sleep(0)
            finally:
                Slices._paused -= 1
            self._ends = time.perf_counter() + SLICE_S / (1 + Slices._paused)


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Other tasks run meanwhile, so do not pass a container that they change."""
    slices = Slices()
    for item in items:
        yield item
        await slices.pause_if_due()
