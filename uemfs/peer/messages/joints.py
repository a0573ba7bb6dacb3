"""About what joins members to each other: splices, and the fences of MPI."""

from uemfs.model.resources import Ticket
from uemfs.model.splice import End
from uemfs.peer.messages.node import Member
from uemfs.peer.requests import Request


class Tap(Request[End]):
    """To the sender's home: lead that descriptor to the receiver. Answered with the full end."""

    tag = "Tap"
    sender: End
    receiver: End
    width: int  # how many members receive


class Pull(Request[memoryview]):
    """To the sender's node. It waits, and there is no data only at the end."""

    tag = "Pull"
    member: Member
    descriptor: int
    serial: int  # of the piece


class HangUp(Request[None]):
    """To the sender's node: nothing more will be read."""

    tag = "HangUp"
    member: Member
    descriptor: int


class Fence(Request[None]):
    """To the home: a rank's new keys. Answered once every rank has come to that fence."""

    tag = "Fence"
    ticket: Ticket
    rank: int
    serial: int
    keys: dict[bytes, bytes]


class GetKeys(Request[dict[bytes, bytes]]):
    """To the home: all that the ranks have put before the fences that they have passed."""

    tag = "GetKeys"
    ticket: Ticket
