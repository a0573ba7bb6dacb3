"""To any server, and between neighbours in the hierarchy."""

import msgspec

from uemfs.model.commands import Command
from uemfs.model.record import Patch
from uemfs.peer.requests import Request


class Lineage(msgspec.Struct):
    """A note downward: the sender, then the registries above it, each with its addresses."""

    ancestors: list[tuple[str, tuple[str, ...]]]
    has_queues: bool = False  # the top has rules for waiting jobs, which only it can apply


class Hello(Request[Lineage]):
    """Take me as your child, or as your peer."""

    protocol: int
    name: str
    incarnation: str
    is_node: bool
    as_peer: bool = False


class Update(msgspec.Struct, omit_defaults=True):
    """A note upward, or to a peer: what has changed at the sender and beneath it."""

    clock: float  # the sender's, by which the times in the patches are to be shifted
    patches: list[Patch] = []
    events: list[bytes] = []
    history: list[bytes] = []
    trace: list[bytes] = []


class Forgotten(msgspec.Struct):
    """A note to all: an admin, or its provider, has given this server up."""

    name: str
    why: str = ""  # a provider's reason


class CommandServer(Request[None]):
    command: Command


class CommandPolicy(Request[None]):
    command: Command


class PolicyInfo(Request[dict[str, str]]):
    pass


class HistorySize(Request[int]):
    pass


class TraceExtent(Request[tuple[int, int]]):
    """The offsets at which what is kept of the trace begins and ends."""


class ReadTrace(Request[bytes]):
    offset: int
    count: int
