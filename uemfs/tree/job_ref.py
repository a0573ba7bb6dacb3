"""The job or member that a directory stands for, and who answers for it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from uemfs.model.commands import Command
from uemfs.model.names import home_of
from uemfs.ninep.files import File
from uemfs.peer.messages.home import CommandJob, Describe, GetInfo, JobBrief, JobPart, Until
from uemfs.peer.messages.local_jobs import CommandLocalJob, DescribeLocalJob, GetLocalInfo
from uemfs.peer.requests import Request
from uemfs.tree.user_session import UserSession

R = TypeVar("R")


@dataclass(frozen=True)
class JobRef:
    session: UserSession
    part: JobPart
    node: str = ""  # set under nodes/NAME/proc, where the node answers in place of the home
    owner: str = ""  # known once its directory has been walked to
    has_ended: bool = False  # by the time that its directory was walked to

    @property
    def home(self) -> str:
        return home_of(self.part.job)

    def member(self, rank: int) -> "JobRef":
        return replace(self, part=JobPart(self.part.job, rank))

    async def ask_home(self, request: Request[R]) -> R:
        return await self.session.ask(self.home, request)

    def require_owner(self) -> None:
        self.session.caller.require_owner(self.part.job, self.owner)

    def shows_size(self, follow: bool) -> bool:
        """A growing stream shows no size, or else `tail` and `wc` would not wait for its end."""
        return (self.has_ended or not follow) and self._may_read()

    async def is_over(self) -> bool:
        return self.has_ended or (await self.describe()).outcome is not None

    async def measure(self, follow: bool, size: Callable[[], Awaitable[int]]) -> int | None:
        """The size of a file that is private to the owner. With `follow`, None until the end."""
        if not self._may_read():
            return None
        if not follow:
            return await size()
        try:
            return await size() if await self.is_over() else None
        except OSError:
            return None  # a stream must still open, so that its reader can wait for the node

    async def describe(self, until: Until = "now") -> JobBrief:
        request = (DescribeLocalJob if self.node else Describe)(self.part, until)
        return await self.session.ask(self.node or self.home, request, may_block=until != "now")

    async def info(self) -> dict[str, str]:
        request = (GetLocalInfo if self.node else GetInfo)(self.part)
        return await self.session.ask(self.node or self.home, request, may_block=False)

    async def command(self, command: Command) -> None:
        request = (CommandLocalJob if self.node else CommandJob)(self.part, command)
        await self.session.tell(self.node or self.home, request)

    def _may_read(self) -> bool:
        return self.session.caller.admin or self.session.caller.user == self.owner


class JobFile(File):
    def __init__(self, ref: JobRef) -> None:
        self._ref = ref
