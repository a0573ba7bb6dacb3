"""Wiring in the features that only some jobs use: splices, PMI and terminals."""

from functools import partial

from uemfs.jobs.home import Home
from uemfs.model.splice import End
from uemfs.node.grants.lifecycle import Grants
from uemfs.peer.mesh import Handlers, Mesh, Origin
from uemfs.pmi.home import Barriers
from uemfs.pmi.node import PmiRelay
from uemfs.splice.home import tap
from uemfs.splice.messages import Tap
from uemfs.splice.node import Splices
from uemfs.terminal.messages import Resize
from uemfs.terminal.node import resize


def home_handlers(home: Home) -> Handlers:
    async def on_tap(request: Tap, origin: Origin) -> End:
        return tap(home.find(request.sender.job), request, origin.caller)

    return {Tap: on_tap, **Barriers(home).handlers()}


class NodeFeatures:
    """Make it before the node starts, so that it hears of the members that are adopted."""

    def __init__(self, mesh: Mesh, grants: Grants) -> None:
        self._grants = grants
        self.splices, self._pmi = Splices(mesh, grants), PmiRelay(mesh, grants)

    def handlers(self) -> Handlers:
        return {Resize: partial(resize, self._grants), **self.splices.handlers()}

    async def close(self) -> None:
        await self.splices.close()
        await self._pmi.close()
