"""One row of a table of verbs, and how a command is run by it."""

import errno
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from uemfs.model.commands import Command
from uemfs.peer.requests import Caller


class Who(Enum):
    ANYONE = auto()
    OWNER = auto()  # an admin may end or mark another's job, but never decide what runs as them
    OWNER_OR_ADMIN = auto()
    ADMIN = auto()


class When(Enum):
    """The states of a job in which it takes a verb."""

    ALWAYS = auto()
    UNENDED = auto()  # after the end it is no error, but a query's ctl skips ended jobs
    BEFORE_COMMAND = auto()  # otherwise EBUSY
    RUNNING = auto()  # otherwise ESRCH


@dataclass
class Target:
    """What a ctl controls, and who writes to it. A handler gets this and the command."""

    caller: Caller

    @property
    def by(self) -> str:
        return self.caller.user or "an admin"

    def require_owner(self, or_admin: bool) -> None:
        raise NotImplementedError

    def require_state(self, when: When, verb: str) -> None:
        """Only a job at its home has states to check."""


T = TypeVar("T", bound=Target)

Handler = Callable[[T, Command], Awaitable[None] | None]


@dataclass(frozen=True)
class Verb(Generic[T]):
    usage: str  # `[X]` is optional and `X...` repeats; the number of arguments is checked by this
    handler: Handler[T]  # it raises ValueError for a bad argument
    who: Who
    when: When = When.ALWAYS
    member: bool = False  # `proc/ID/RANK/ctl` takes it too
    on_node: Handler[Any] | None = None  # for `nodes/NAME/proc/ID/ctl`, which needs no home
    check: Callable[[Command], object] | None = None  # of the arguments, before that of the state

    def check_usage(self, command: Command) -> None:
        parts, count = self.usage.split(), len(command.arguments)
        least = sum(not part.startswith("[") for part in parts)
        if count < least or (count > len(parts) and "..." not in self.usage):
            raise OSError(errno.EINVAL, f"usage: {command.verb} {self.usage}".rstrip())

    async def run(self, target: T, command: Command) -> None:
        if self.who is Who.ADMIN:
            target.caller.require_admin(f"use `{command.verb}`")
        elif self.who is not Who.ANYONE:
            target.require_owner(or_admin=self.who is Who.OWNER_OR_ADMIN)
        try:
            if self.check:
                self.check(command)
            target.require_state(self.when, command.verb)
            if (work := self.handler(target, command)) is not None:
                await work
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{command.verb}: {error}") from None
