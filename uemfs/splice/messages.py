"""The messages between the two ends of a splice."""

from uemfs.model.splice import End
from uemfs.peer.messages.node import Member
from uemfs.peer.requests import Request


class Tap(Request[End]):
    """To the sender's home: record the splice. Answered with its end, with the rank filled in."""

    tag = "Tap"
    sender: End
    receiver: End
    width: int  # how many members receive


class Pull(Request[memoryview]):
    """To the sender's node: the next piece of data. It waits, and is empty only at the end."""

    tag = "Pull"
    member: Member
    descriptor: int
    serial: int  # of the piece


class HangUp(Request[None]):
    """To the sender's node: nothing more will be read."""

    tag = "HangUp"
    member: Member
    descriptor: int
