"""What a server believes to be above it, in an order of messages that daemons show only rarely."""

import asyncio

from uemfs.model.record import Facts
from uemfs.peer.channel import note_frame
from uemfs.peer.identity import EVERYONE, Identity
from uemfs.peer.link import Link
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.server import Lineage
from uemfs.peer.own_record import OwnRecord
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.index import Index


def test_a_node_knows_the_root_that_its_rack_joined_just_after_welcoming_it():
    rack, root = ("rack", ()), ("root", ())

    async def join():
        own_record = OwnRecord("a", Facts("first", (EVERYONE,)), lambda patch: None)
        hierarchy = Hierarchy(Index(), own_record, (), has_queues=False)
        mesh = Mesh("a", "root", (), dialler=None, route=hierarchy.route)
        mesh.add_handlers({Lineage: hierarchy.hear_lineage})
        parent = mesh.adopt(Link(Identity("rack", "registry", (EVERYONE,))))
        parent.link.on_frame(memoryview(note_frame(Lineage([rack, root], has_queues=True))))
        hierarchy.attach(parent, Lineage([rack]))
        await mesh.close()
        return hierarchy

    hierarchy = asyncio.run(join())
    assert (hierarchy.ancestors, hierarchy.top_has_queues) == ([rack, root], True)
