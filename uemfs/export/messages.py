"""What daemons send each other for `export` and `stage`. Tags and fields keep 0.1.0's words."""

from uemfs.model.resources import Ticket
from uemfs.peer.requests import Request


class AskExportServer(Request[bytes]):
    """To the daemon that the export server is attached to. `wire` defines the questions."""

    tag = "AskLender"
    token: str
    question: bytes


class FetchBlock(Request[bytes]):
    """To a node of the same job. If it lacks the block, it fetches it in turn."""

    tag = "FetchBlock"
    ticket: Ticket
    loan: str  # the export's name
    digest: bytes
    upstream: tuple[str, ...]  # the nodes between it and the export server, nearest first
