"""What the node of an MPI rank asks the job's home."""

from uemfs.model.resources import Ticket
from uemfs.peer.requests import Request

Keys = dict[bytes, bytes]


class Fence(Request[None]):
    """A rank has reached a barrier with these new keys. Answered once every rank has."""

    tag = "Fence"
    ticket: Ticket
    rank: int
    serial: int  # how many barriers it has passed
    keys: Keys


class GetKeys(Request[Keys]):
    """All the keys that the ranks had put before the last barrier."""

    tag = "GetKeys"
    ticket: Ticket
