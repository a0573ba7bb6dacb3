"""`clone`, and the `ctl` of a job, which is what an open clone is."""

from uemfs.jobs.home import Resident
from uemfs.model.commands import Command
from uemfs.model.events import Mode, Submitted
from uemfs.model.query import Terms
from uemfs.ninep.files import READ_WRITE, Access, File, Handle
from uemfs.peer.messages.home import Part
from uemfs.peer.messages.registry import CheckTerms
from uemfs.tree.ctl import CtlHandle
from uemfs.tree.subject import Subject
from uemfs.tree.visit import Visit


class Clone(File):
    mode = READ_WRITE
    waits_for = "free nodes"
    allocates = True

    def __init__(
        self, visit: Visit, terms: Terms = (), mode: Mode = "cloud", beneath: str = ""
    ) -> None:
        self._visit, self._terms, self._allocation, self._beneath = visit, terms, mode, beneath

    async def open(self, access: Access) -> Handle:
        visit, mode = self._visit, self._allocation
        user = visit.caller.require_user()
        if mode == "queue":
            await visit.ask_top(CheckTerms(self._terms))
        held, has_input = access.read and access.write, access.read and mode != "queue"
        birth = Submitted(user, self._terms, mode, held, has_input, self._beneath)
        return _CloneHandle(visit, await visit.host.home.clone(birth))


class JobCtl(File):
    mode = READ_WRITE
    waits_for = "the command to finish"

    def __init__(self, subject: Subject, owner: str) -> None:
        self._subject, self._owner = subject, owner

    async def measure(self) -> int | None:
        return len(f"{self._subject.part.job}\n")

    async def open(self, access: Access) -> Handle:
        if access.write:
            self._subject.visit.caller.require_owner(self._subject.part.job, self._owner)
        return _JobHandle(self._subject, may_hold=access.read)


class _JobHandle(CtlHandle):
    def __init__(self, subject: Subject, may_hold: bool) -> None:
        super().__init__(self._command, f"{subject.part.job}\n")
        self._subject, self._home = subject, subject.visit.host.home
        self._may_hold = may_hold and subject.home == subject.visit.server and not subject.node
        self._held: Resident | None = None

    async def close(self, orderly: bool) -> None:
        try:
            await super().close(orderly)
        finally:
            if self._held:
                await self._home.let_go(self._held)

    async def _command(self, command: Command) -> None:
        if command.verb != "hold" or not self._may_hold:
            await self._subject.command(command)
        elif not self._held:
            resident = self._home.find(self._subject.part.job)
            job = resident.job
            self._subject.visit.caller.require_owner(job.id, job.state.user, or_admin=False)
            self._home.hold(resident)
            self._held = resident


class _CloneHandle(_JobHandle):
    def __init__(self, visit: Visit, resident: Resident) -> None:
        is_held = resident.job.state.held
        super().__init__(Subject(visit, Part(resident.job.id)), may_hold=is_held)
        self._resident = resident
        self._held = resident if is_held else None
        self._is_known = False

    async def read(self, offset: int, count: int) -> bytes:
        self._is_known = True
        return await super().read(offset, count)

    async def close(self, orderly: bool) -> None:
        state = self._resident.job.state
        try:
            await super().close(orderly)
        finally:
            if not (self._is_known or state.has_command or state.birth.held):
                # Nobody has its id, so nobody could give it a command.
                await self._home.release(self._resident, "its clone was closed with no command")
