"""Ending the 9P request of a call that has been cancelled."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from uemfs.fuse.calls import FuseCall, serving
from uemfs.ninep.blocking import Cancellation

P = ParamSpec("P")
T = TypeVar("T")


def cancellation_of(call: FuseCall) -> Cancellation:
    cancellation = Cancellation()
    call.on_cancel = cancellation.cancel
    if call.cancelled():
        cancellation.cancel()
    return cancellation


def may_block(operation: Callable[P, T]) -> Callable[P, T]:
    """If the mount itself has cancelled the call, its caller hears why."""

    @functools.wraps(operation)
    def serve(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return operation(*arguments, **keywords)
        except InterruptedError as error:
            raise serving.call.refusal or error from None

    return serve
