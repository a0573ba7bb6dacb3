"""Giving a member the directory and environment of the job that it runs beside."""

import errno
from dataclasses import dataclass

from msgspec.structs import replace

from uemfs.beside.messages import GetStart
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants
from uemfs.node.running.process import Process
from uemfs.node.shepherd.order import Order
from uemfs.peer.concurrency import patiently
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.node import Start
from uemfs.peer.requests import Caller


@dataclass(frozen=True)
class OuterContext:
    mesh: Mesh
    grants: Grants

    def is_wanted(self, start: Start) -> bool:
        grant = self.grants.unsettled.get(start.ticket)
        return grant is not None and grant.record.want.is_beside

    async def add_to_start(
        self, start: Start, grant: Grant, rank: int, order: Order, process: Process
    ) -> None:
        """Its own `env` and `dir` still count."""
        outer, orders = self.grants.resources.outer_of(grant), self.grants.orders
        if not outer:
            raise OSError(errno.ESRCH, f"{grant.record.want.inside} has ended")
        request, owner = GetStart(outer.job), Caller(grant.user)
        theirs = await patiently(lambda: self.mesh.call(outer.home, request, owner))
        if theirs.ticket != outer.ticket:
            raise OSError(errno.ESRCH, f"{outer.job} has left this node")
        first = orders.ranks(theirs)[0]
        theirs = theirs.of(first)
        theirs = replace(theirs, variables=theirs.variables | start.variables, is_boot=False)
        model = orders.build(outer.record, theirs, first)
        order.is_login, order.umask = model.is_login, model.umask
        order.environment, order.overrides = model.environment, model.overrides
        if not start.settings.dir:  # what is exported or staged shows only to the job itself
            order.directory = "" if theirs.settings.loans else model.directory
