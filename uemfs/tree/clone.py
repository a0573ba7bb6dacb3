"""`clone`, and the `ctl` of a job, which is what an open clone is."""

from uemfs.jobs.submitting import Hold
from uemfs.model.commands import Command
from uemfs.model.events import Mode, Submitted
from uemfs.model.query import Terms
from uemfs.ninep.files import READ_WRITE, Access, File, Handle
from uemfs.peer.concurrency import quietly
from uemfs.peer.messages.home import Part
from uemfs.peer.messages.registry import CheckTerms
from uemfs.peer.messages.submitting import DropUnused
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
        here = held and access.append and not access.append_is_guessed
        return _CloneHandle(visit, *await visit.host.submitter.clone(birth, visit.caller, here))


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
    def __init__(self, subject: Subject, may_hold: bool, hold: Hold | None = None) -> None:
        super().__init__(self._command, f"{subject.part.job}\n")
        self._subject, self._submitter = subject, subject.visit.host.submitter
        self._may_hold, self._hold = may_hold and not subject.node, hold

    async def close(self, orderly: bool) -> None:
        try:
            await super().close(orderly)
        finally:
            if self._hold:
                await self._submitter.let_go(self._hold, self._subject.visit.has_expired())

    async def _command(self, command: Command) -> None:
        subject = self._subject
        if command.verb != "hold" or not self._may_hold:
            await subject.command(command)
        elif not self._hold:
            self._hold = await self._submitter.hold(subject.part.job, subject.visit.caller)


class _CloneHandle(_JobHandle):
    def __init__(self, visit: Visit, job: str, hold: Hold | None) -> None:
        super().__init__(Subject(visit, Part(job)), bool(hold), hold)
        self._is_known = bool(hold)

    async def read(self, offset: int, count: int) -> bytes:
        self._is_known = True
        return await super().read(offset, count)

    async def close(self, orderly: bool) -> None:
        subject = self._subject
        try:
            await super().close(orderly)
        finally:
            if not self._is_known:
                await quietly(subject.visit.tell(subject.home, DropUnused(subject.part.job)))
