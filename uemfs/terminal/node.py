"""Passing a window's new size on to the shepherds of a job."""

from uemfs.node.grants.lifecycle import Grants
from uemfs.node.shepherd import wire
from uemfs.peer.mesh import Origin
from uemfs.terminal.messages import Resize


async def resize(grants: Grants, request: Resize, origin: Origin) -> None:
    if grant := await grants.find(request.ticket, origin.caller):
        await grants.changes.until(lambda: not grant.starting)
        for process in grant.processes.values():
            process.tell(wire.RESIZE, request.rows, request.columns)
