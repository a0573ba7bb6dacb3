"""A node takes holds from one owner. The hierarchy here is a stand-in."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from uemfs.model.record import Facts
from uemfs.model.resources import Hold
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.node import SetHolds
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.requests import NOBODY
from uemfs.registry.queue.holds import HoldGuard

RESERVATION = Hold(0, 9, user="ann")


def test_only_the_latest_holds_of_the_highest_registry_count():
    own_record = OwnRecord("a", Facts(), lambda patch: None)
    own_record.record.holds = (RESERVATION,)
    hierarchy = SimpleNamespace(
        parent=object(), ancestors=[("rack", ()), ("top", ())], on_lineage=[]
    )
    guard = HoldGuard(own_record, hierarchy)

    def send(sender, epoch, serial, job):
        request = SetHolds(epoch, serial, time.monotonic(), (Hold(5, 9, job),))
        asyncio.run(guard.set_holds(request, Origin(NOBODY, sender)))

    def held():
        assert own_record.record.holds[0] == RESERVATION
        return [(hold.job, hold.epoch) for hold in own_record.record.holds[1:]]

    send("top", 7, 3, "top.1")
    for stale in ("rack", 9, 9), ("top", 7, 2), ("top", 6, 9):
        with pytest.raises(OSError, match="latest holds of top"):
            send(*stale, "top.2")
    assert held() == [("top.1", 7)]

    hierarchy.ancestors.pop()
    hierarchy.on_lineage[0]()
    assert held() == []
    with pytest.raises(OSError, match="latest holds of rack"):
        send("top", 7, 4, "top.3")
    send("rack", 1, 0, "rack.1")
    assert held() == [("rack.1", 1)]
