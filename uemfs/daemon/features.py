"""Wiring in the features that only some jobs use: scripts, splices, PMI, terminals, staging."""

import errno

from uemfs.batch.home import StoredScripts
from uemfs.batch.node import ScriptCopies, hold_node
from uemfs.beside.home import start_of
from uemfs.beside.messages import GetStart
from uemfs.beside.node import OuterContext
from uemfs.daemon.config import Config
from uemfs.export.node.stager import Stager
from uemfs.jobs.home import Home
from uemfs.model.splice import End
from uemfs.node.grants.lifecycle import Grants, StartHook
from uemfs.peer.mesh import Handlers, Mesh, Origin
from uemfs.peer.messages.node import Start
from uemfs.pmi.home import Barriers
from uemfs.pmi.node import PmiRelay, add_pmi
from uemfs.splice.home import tap
from uemfs.splice.messages import Tap
from uemfs.splice.node import Splices, add_splices
from uemfs.terminal.node import add_terminal


def home_handlers(home: Home) -> Handlers:
    async def on_tap(request: Tap, origin: Origin) -> End:
        return tap(home.find(request.sender.job), request, origin.caller)

    async def on_get_start(request: GetStart, origin: Origin) -> Start:
        return start_of(home.find(request.job), origin.caller)

    return {
        Tap: on_tap,
        GetStart: on_get_start,
        **Barriers(home).handlers(),
        **StoredScripts(home).handlers(),
    }


class NodeFeatures:
    """Make it before the node recovers, so that it hears of the members that are adopted."""

    def __init__(self, mesh: Mesh, grants: Grants, config: Config) -> None:
        self.splices, self._pmi = Splices(mesh, grants), PmiRelay(mesh, grants)
        self._outer = OuterContext(mesh, grants)
        self.stager = Stager(mesh, grants, config.state / "borrowed", config.stage_cache)
        self.scripts = ScriptCopies(grants, config.socket)
        self._node, self._max_grace_s = mesh.name, config.max_grace_s

    def handlers(self) -> Handlers:
        return {**self.splices.handlers(), **self.stager.handlers()}

    def start_hooks(self, start: Start) -> list[StartHook]:
        """Those of the features that this job uses, in the order in which they run."""
        if start.script and start.nodes[0] != self._node:
            return [hold_node]
        hooks = (
            (start.settings.grace > self._max_grace_s, self._refuse_grace),
            (start.script, self.scripts.add_to_start),
            (self._outer.is_wanted(start), self._outer.add_to_start),
            (start.splices, add_splices),
            (start.settings.pty, add_terminal),
            (start.settings.mpi, add_pmi),
            (start.settings.loans, self.stager.add_to_start),
        )
        return [hook for is_used, hook in hooks if is_used]

    async def _refuse_grace(self, *_: object) -> None:
        fault = f"its grace is longer than the {self._max_grace_s:g} s of this node's max_grace"
        raise OSError(errno.EINVAL, fault)

    async def close(self) -> None:
        await self.splices.close()
        await self._pmi.close()
