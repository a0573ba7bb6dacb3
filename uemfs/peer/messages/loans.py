"""About the files that a job's caller lends to it."""

from uemfs.model.resources import Ticket
from uemfs.peer.requests import Request


class AskLender(Request[bytes]):
    """To the server that a lender is attached to. `uemfs.export.wire` says what can be asked."""

    tag = "AskLender"
    token: str
    question: bytes


class FetchBlock(Request[bytes]):
    """To a node of the same job. If it lacks the block, it fetches it in turn."""

    tag = "FetchBlock"
    ticket: Ticket
    loan: str
    digest: bytes
    upstream: tuple[str, ...]  # the nodes between it and the lender, nearest first
