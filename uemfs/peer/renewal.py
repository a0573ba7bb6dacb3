"""Waiting for an expired certificate to be renewed, where a running job's data must get through."""

import errno
import math
from contextlib import suppress
from typing import TypeVar

from uemfs.peer import uptime
from uemfs.peer.concurrency import patiently
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.registry import Fetch
from uemfs.peer.requests import TOP, Caller, Request

RECENT_S = 10.0  # an expiry that lasts is noted more often than this

R = TypeVar("R")

_noted_at = -math.inf


def note_expiry() -> None:
    """This daemon's certificate has expired, or that of one that it has just dialled."""
    global _noted_at
    _noted_at = uptime.now()


def is_expiry_recent() -> bool:
    """Also for a little while after a renewal, in which links are made anew."""
    return uptime.now() - _noted_at < RECENT_S


async def call_despite_expiry(mesh: Mesh, server: str, request: Request[R], caller: Caller) -> R:
    """A direct call that is safe to repeat. It waits out a restart, and any expiry."""
    was_expired = False
    while True:
        try:
            return await patiently(lambda: mesh.call_directly(server, request, caller))
        except OSError as error:
            is_expired = error.errno == errno.EHOSTDOWN and await _is_expired(mesh, server)
            if not (is_expired or (was_expired and error.errno == errno.EHOSTDOWN)):
                raise
            was_expired = is_expired  # one more round, in which to join again


async def _is_expired(mesh: Mesh, server: str) -> bool:
    if is_expiry_recent():
        return True
    with suppress(OSError):
        return any(it.has_expired_certificate for it in await mesh.call(TOP, Fetch([server])))
    return False
