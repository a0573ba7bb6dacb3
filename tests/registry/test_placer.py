"""Reserving nodes over a stand-in for a network, which loses what daemons lose only rarely."""

import asyncio
import errno

import pytest

from uemfs.model.query import parse
from uemfs.model.resources import Ticket, want_of
from uemfs.peer.messages.node import Reserve, Reserved
from uemfs.registry.index import Index
from uemfs.registry.placing.reserver import NodeChoice, PendingJob, Reserver

AWAY = OSError(errno.EHOSTDOWN, "it is away")
GRANT = Reserved({"cpus": 1})


class Network:
    def __init__(self, **answers):
        self.answers, self.freed = answers, []

    async def scatter(self, names, request, caller):
        await asyncio.sleep(0)
        if not isinstance(request, Reserve):
            self.freed += [name for name in names if self.answers[name] is not AWAY]
        return {name: self.answers[name] for name in names}

    async def reserve_all(self):
        query = parse((f"num={len(self.answers)}",), Index().counters)
        order = PendingJob(Ticket("root.1", "first", 0), query, want_of(query, "me", "root.1"), 0)
        return await Reserver(self, Index(), None).reserve(
            NodeChoice(order, list(self.answers), "")
        )


def test_a_ticket_is_free_for_another_try_only_once_its_nodes_have_let_go():
    network = Network(a=GRANT, b=Reserved())
    assert asyncio.run(network.reserve_all()) is None
    assert network.freed == ["a"]


def test_a_ticket_that_a_silent_node_may_hold_is_not_used_again():
    network = Network(a=GRANT, b=AWAY)
    with pytest.raises(OSError, match="it is away"):
        asyncio.run(network.reserve_all())
    assert network.freed == ["a"]
