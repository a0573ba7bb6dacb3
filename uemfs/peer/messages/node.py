"""To a node, about a job's grant there. Each is safe to repeat."""

from typing import ClassVar, Literal

import msgspec

from uemfs.model.events import Inherited, JobLimits, JobSettings, MemberSettings, Variables
from uemfs.model.outcome import Outcome
from uemfs.model.resources import Amounts, Hold, Ticket, Want
from uemfs.model.splice import Splice
from uemfs.peer.requests import Request

Stream = Literal["stdout", "stderr", "reports"]  # only a task list's members have the last

PIECE_BYTES = 256 << 10  # of a member's output, merged at once


class Member(msgspec.Struct, frozen=True, array_like=True):
    """One process of one run of a job."""

    node: str
    ticket: Ticket
    rank: int


class Reserved(msgspec.Struct, omit_defaults=True):
    granted: Amounts | None = None
    contended: bool = False  # refused for a younger request, which may yet give its grant back
    master: str = ""  # for a group: a HOST:PORT at which a member here can listen


class Reserve(Request[Reserved]):
    tag = "Reserve"
    ticket: Ticket
    want: Want
    age_s: float
    in_group: bool


class SetHolds(Request[None]):
    """Replace the holds for jobs. ESTALE unless from the node's top, and its latest."""

    tag = "SetHolds"
    epoch: int
    serial: int
    clock: float  # the sender's, by which the times are to be shifted
    holds: tuple[Hold, ...]


class Retune(Request[None]):
    """Begin to change a parameter of the system. EBUSY unless the node is idle."""

    tag = "Retune"
    parameter: str
    value: str


class Start(Request[dict[int, Outcome]], forbid_unknown_fields=True):
    """Answered with the members that could not start. ENOENT if there is no grant."""

    tag = "Start"
    ticket: Ticket
    nodes: tuple[str, ...]
    argv: tuple[bytes, ...]  # none for a task list
    settings: JobSettings
    inherited: Inherited
    variables: Variables
    has_input: bool
    is_boot: bool = False
    splices: tuple[Splice, ...] = ()
    script: bytes = b""
    members: dict[int, MemberSettings] = {}
    apps: tuple[int, ...] = ()  # each rank's MPI_APPNUM, unless all are 0

    def of(self, rank: int) -> "Start":
        """With what that member has of its own in place of the job's."""
        if not (own := self.members.get(rank)):
            return self
        replace = msgspec.structs.replace
        settings = replace(self.settings, dir=own.dir or self.settings.dir)
        variables = self.variables | own.variables
        argv = own.argv or self.argv
        return replace(self, argv=argv, settings=settings, variables=variables, members={})


class ShepherdRequest(Request[None]):
    """A node passes each subclass on to the job's shepherds, as its tag and its other fields.

    A shepherd that an earlier release has started ignores a tag that it does not know.
    """

    ticket: Ticket


class WarnToMove(ShepherdRequest):
    """Give the program its `warn` signal, once. However it then exits, it has this reason."""

    tag = "WarnToMove"
    reason: str


class Renew(Request[bool]):
    """Answered with whether the reservation still stands. If so, its lease begins anew."""

    tag = "Renew"
    ticket: Ticket


class Vacate(Request[None]):
    """Admit no more jobs to an allocation's grant, and free it when those inside have ended."""

    tag = "Vacate"
    ticket: Ticket


class SetLimits(Request[None]):
    """Take the larger of the present limits and these, or refuse; and then the final ones."""

    tag = "SetLimits"
    ticket: Ticket
    limits: JobLimits
    is_final: bool = False


class Signal(Request[None]):
    tag = "Signal"
    ticket: Ticket
    number: int
    rank: int | None = None
    also_inside: bool = False  # for a batch script, which release 0.1.0 never runs


class Kill(Request[bool]):
    """Answered with whether anything had started. If not, the grant is freed."""

    tag = "Kill"
    ticket: Ticket
    rank: int | None = None


class Discard(Request[None]):
    """Kill what runs, free the grant, and delete the output."""

    tag = "Discard"
    ticket: Ticket


class FeedInput(Request[int]):
    """Standard input from `offset`. Answered with how much the member has taken in all."""

    tag = "Feed"
    member: Member
    offset: int
    data: bytes
    end: bool


class Chunk(msgspec.Struct, array_like=True):
    data: bytes
    size: int  # of the whole stream so far


class ReadOutput(Request[Chunk]):
    tag = "ReadOutput"
    outlives_node: ClassVar[bool] = True

    member: Member
    stream: Stream
    offset: int
    count: int
    follow: bool = False  # wait for more; and all before `offset` has reached its reader
    is_due: bool = False  # only wait: a task is reported while its output is still in the pipe


class ReadTaskOutput(Request[Chunk]):
    """What a running task has written. There is nothing in its first second, or after its end."""

    tag = "ReadTaskOutput"
    member: Member
    task: int
    stream: Stream
    offset: int
    count: int


class DropOutput(Request[None]):
    """All before `offset` has reached its reader, so a transient job need not keep it."""

    tag = "DropOutput"
    member: Member
    stream: Stream
    offset: int


class OutputSpan(msgspec.Struct, array_like=True):
    end: int
    lines: int
    unterminated: bool  # its last line has no newline
    last: bool  # nothing will follow
    size: int  # of the whole stream so far


class CutOutput(Request[OutputSpan]):
    """How far from `offset` the next piece of output goes. `follow` is as in ReadOutput."""

    tag = "CutOutput"
    outlives_node: ClassVar[bool] = True

    member: Member
    stream: Stream
    offset: int
    whole_lines: bool
    follow: bool
