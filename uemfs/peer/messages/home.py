"""To a job's home. With `locally`, a node answers instead, for its own members of the job."""

from typing import Literal

import msgspec

from uemfs.model.commands import Command
from uemfs.model.outcome import Outcome
from uemfs.model.query import Terms
from uemfs.model.resources import Ticket
from uemfs.peer.messages.node import Member, Stream
from uemfs.peer.requests import Request


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job, or one member of it."""

    job: str
    rank: int | None = None
    locally: bool = False


class Brief(msgspec.Struct, omit_defaults=True):
    user: str
    ranks: tuple[int, int] = (0, 0)  # as for range()
    node: str = ""  # that of its first member
    takes_input: bool = False
    outcome: Outcome | None = None
    source: Member | None = None  # whose output, byte for byte, is the part's; else it is merged


class Describe(Request[Brief]):
    part: Part
    until: Literal["now", "started", "ended"] = "now"


class GetInfo(Request[dict[str, str]]):
    part: Part


class CommandJob(Request[None]):
    part: Part
    command: Command


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """A stretch of one member's output, and its place in the merged stream."""

    member: Member
    start: int
    end: int
    position: int
    size: int  # with labels and an added newline
    label: bytes = b""
    add_newline: bool = False


class Pieces(msgspec.Struct, array_like=True):
    pieces: list[Piece]
    size: int  # of the merged stream so far


class GetPieces(Request[Pieces]):
    """Those from `offset` on. With `follow` it waits, and there are none only at the end."""

    part: Part
    stream: Stream
    offset: int
    follow: bool


class GetEvents(Request[list[bytes]]):
    """Lines from the `first` on. It waits, and there are none only when the job has ended."""

    job: str
    first: int


class WriteInput(Request[int]):
    """Append to standard input. Answered with how much has been accepted in all."""

    part: Part
    data: bytes


class FindJobs(Request[list[dict[str, str]]]):
    """The `info` of the jobs that satisfy the terms, oldest first, or only some keys of it."""

    terms: Terms
    keys: tuple[str, ...] | None = None
    limit: int | None = None


class Status(msgspec.Struct, omit_defaults=True):
    """How one reservation stands."""

    ticket: Ticket
    outcomes: dict[int, Outcome] = {}
    blocked: dict[int, str] = {}  # the stream at whose quota each member waits
    has_inner: bool = False
    unenforced: tuple[str, ...] = ()


# What a node is to do with a reservation: `wait` neither renews its lease nor ends it.
Ruling = Literal["keep", "wait", "kill", "discard"]


class Rulings(msgspec.Struct):
    rulings: list[Ruling]
    again_in_s: float


class Report(Request[Rulings]):
    """From a node: at each change, and regularly while it holds anything for this home."""

    statuses: list[Status]
