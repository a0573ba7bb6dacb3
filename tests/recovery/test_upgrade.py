"""What a daemon makes of a later release's requests."""

import asyncio
import errno

import pytest

from uemfs.model import events
from uemfs.model.resources import Ticket
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages import node
from uemfs.peer.requests import Request


class Settings(events.JobSettings, frozen=True):
    sandbox: bool = False


class Start(node.Start):
    container: str = ""


class Migrate(Request[None]):
    tag = "Migrate"


def start(settings, **more):
    ticket = Ticket("home.1", "x", 1)
    return Start(ticket, ("old",), (b"true",), settings, events.Inherited(), {}, False, **more)


def answer_to(request):
    async def started(request, origin):
        return {}

    async def ask():
        mesh = Mesh("old", "", (), dialler=None, route=None)
        mesh.add_handlers({node.Start: started})
        try:
            return (await mesh.scatter(["old"], request))["old"]
        finally:
            await mesh.close()

    return asyncio.run(ask())


def test_a_job_that_uses_nothing_new_starts():
    assert answer_to(start(Settings(procs=2))) == {}


@pytest.mark.parametrize(
    ("request_", "unknown"),
    [
        (start(Settings(sandbox=True)), "sandbox"),
        (start(Settings(), container="alpine"), "container"),
        (Migrate(), "Migrate"),
    ],
)
def test_what_is_new_is_refused_and_never_ignored(request_, unknown):
    refusal = answer_to(request_)
    assert refusal.errno == errno.EOPNOTSUPP
    assert unknown in refusal.strerror and "upgrade it" in refusal.strerror
