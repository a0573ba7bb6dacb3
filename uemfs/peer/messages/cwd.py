"""To a node, for `proc/ID/RANK/cwd/`."""

from uemfs.peer.messages.node import Member
from uemfs.peer.requests import Request


class ReadCwd(Request[bytes]):
    """9P2000.L requests for the member's directory, answered with their replies.

    They begin with no fids, unless the last batch of the same `listing` left some.
    """

    tag = "ReadCwd"
    member: Member
    requests: bytes
    listing: int = 0  # a random number, for a directory that is read in several batches
