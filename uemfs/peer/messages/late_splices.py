"""The messages of a splice that feeds a job from another's stored output. All are repeatable."""

import msgspec

from uemfs.model.resources import Ticket
from uemfs.model.splice import End, LateSplice
from uemfs.peer.messages.node import Member
from uemfs.peer.requests import Request


class TapStored(Request[LateSplice]):
    """To the sender's home, which stores nothing: check the splice, and fill in its ranks."""

    tag = "TapStored"
    sender: End
    receiver: End
    width: int  # how many members receive


class SenderState(msgspec.Struct, omit_defaults=True):
    fault: str = ""  # why its output is not whole, or cannot be had
    size: int = 0  # of its output, at least
    has_ended: bool = False


class CheckSender(Request[SenderState]):
    """To the sender's home. It is answered once the sender has started, or has ended."""

    tag = "CheckSender"
    splice: LateSplice  # seen from one member
    until_ended: bool


class Pulled(msgspec.Struct, omit_defaults=True):
    fed: int  # bytes of input that the member has taken in all
    fault: str = ""  # why it stopped short of the end of the output
    may_pass: bool = False  # a server is away, and may be restarting


class PullStored(Request[Pulled]):
    """To the receiver's node: feed the member all of that output, and leave its input open.

    EPIPE if the input has been ended or closed.
    """

    tag = "PullStored"
    member: Member
    sender: End
    start: int  # where the output begins in the member's input


class CanPullStored(Request[None]):
    """To a receiver's node, so that one of an older release refuses before anything is stored."""

    tag = "CanPullStored"


class CutShort(Request[None]):
    """To a receiver's nodes: the job is about to fail, so its own splices get no clean end."""

    tag = "CutShort"
    ticket: Ticket
