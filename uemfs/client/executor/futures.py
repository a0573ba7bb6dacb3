"""Ending a call's future, whatever the call has returned or raised."""

import os
import pickle
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

FORKED = "this Executor belongs to the process that made it; make another in the forked child"


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a worker raised."""


class CallFuture(Future[T]):
    """Waiting for it raises in a forked child, where nothing would end it."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def result(self, timeout: float | None = None) -> T:
        self._refuse_child()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_child()
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # slow to import

        self._refuse_child()
        return asyncio.wrap_future(self).__await__()

    def _refuse_child(self) -> None:
        if os.getpid() != self._pid and not self.done():
            raise RuntimeError(FORKED)


def begin(future: Future[Any]) -> bool:
    """False if it was cancelled. It runs already if it was sent ahead to a worker that died."""
    return future.running() or future.set_running_or_notify_cancel()


def settle(future: Future[Any], trace: str, pickled: bytes) -> None:
    """`trace` is empty unless the call raised."""
    try:
        value = pickle.loads(pickled)
        # A Future takes an exception that is false, as one of no length is, for none at all.
        if trace and not (isinstance(value, BaseException) and value):
            value = RuntimeError(f"the call raised {type(value).__name__}")
    except BaseException as error:
        value = error
        error.add_note(f"What the call {'raised' if trace else 'returned'} cannot be unpickled.")
        if not trace:
            return fail(future, value)
    if not trace:
        return _end(future.set_result, value)
    object.__setattr__(value, "__cause__", RemoteTraceback(f"\n{trace}"))  # it may be frozen
    return fail(future, value)


def fail(future: Future[Any], error: BaseException) -> None:
    _end(future.set_exception, error)


def _end(end: Callable[[Any], None], value: object) -> None:
    with suppress(BaseException):  # of a callback that exits; the other futures need this thread
        end(value)
