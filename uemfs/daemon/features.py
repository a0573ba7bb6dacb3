"""Wiring in the features that only some jobs use: scripts, splices, PMI, terminals, staging."""

import errno

from uemfs.batch.home import StoredScripts
from uemfs.batch.node import ScriptCopies, hold_node
from uemfs.beside.home import start_of
from uemfs.beside.messages import GetStart
from uemfs.beside.node import OuterContext
from uemfs.daemon.config import Config
from uemfs.export.cwd.node import WorkingDirectories
from uemfs.export.node.stager import Stager
from uemfs.jobs.home import Home
from uemfs.model.splice import End, LateSplice
from uemfs.ninep.files import Access, Handle
from uemfs.node.grants.lifecycle import Grants, StartHook
from uemfs.peer.mesh import Handlers, Mesh, Origin
from uemfs.peer.messages.home import JobPart
from uemfs.peer.messages.late_splices import CheckSender, SenderState, TapStored
from uemfs.peer.messages.node import Start
from uemfs.peer.requests import Caller
from uemfs.pmi.home import Barriers
from uemfs.pmi.node import PmiRelay, add_pmi
from uemfs.splice.home import tap
from uemfs.splice.late_home import check_sender, tap_stored
from uemfs.splice.messages import Tap
from uemfs.splice.node import Splices, add_splices
from uemfs.terminal.node import add_terminal
from uemfs.tree.job_ref import JobRef
from uemfs.tree.output import OutputFile
from uemfs.tree.user_session import LocalServer, UserSession


def home_handlers(home: Home) -> Handlers:
    async def on_tap(request: Tap, origin: Origin) -> End:
        return tap(home.find(request.sender.job), request, origin.caller)

    async def on_tap_stored(request: TapStored, origin: Origin) -> LateSplice:
        return tap_stored(home.find(request.sender.job), request, origin.caller)

    async def on_check_sender(request: CheckSender, origin: Origin) -> SenderState:
        return await check_sender(home, request, origin.caller)

    async def on_get_start(request: GetStart, origin: Origin) -> Start:
        return start_of(home.find(request.job), origin.server, origin.caller)

    return {
        Tap: on_tap,
        TapStored: on_tap_stored,
        CheckSender: on_check_sender,
        GetStart: on_get_start,
        **Barriers(home).handlers(),
        **StoredScripts(home).handlers(),
    }


async def open_output(local: LocalServer, sender: End, owner: Caller) -> Handle:
    """For a late splice: the `stdout` or `stderr` of a job or member, once the job has started."""
    session = UserSession(local, owner)
    brief = await JobRef(session, JobPart(sender.job)).describe("started")
    ref = JobRef(session, JobPart(sender.job, sender.rank), owner=brief.user)
    return await OutputFile(ref, sender.stream, follow=True).open(Access(read=True))


class NodeFeatures:
    """Make it before the node recovers, so that it hears of the members that are adopted."""

    def __init__(self, mesh: Mesh, grants: Grants, config: Config) -> None:
        self.splices, self._pmi = Splices(mesh, grants), PmiRelay(mesh, grants)
        self._outer = OuterContext(mesh, grants)
        self.stager = Stager(mesh, grants, config.state / "borrowed", config.stage_cache)
        self.scripts = ScriptCopies(grants, config.socket)
        self._directories = WorkingDirectories(mesh, grants)
        self._node, self._max_grace_s = mesh.name, config.max_grace_s

    def handlers(self) -> Handlers:
        return {**self.splices.handlers(), **self.stager.handlers(), **self._directories.handlers()}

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
        await self._directories.close()
