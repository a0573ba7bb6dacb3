"""What a job's home tells its nodes about terminals."""

from uemfs.model.resources import Ticket
from uemfs.peer.requests import Request


class Resize(Request[None]):
    tag = "Resize"
    ticket: Ticket
    rows: int
    columns: int
