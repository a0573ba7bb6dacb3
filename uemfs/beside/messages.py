"""From a node to the home of the job that another is to run beside."""

from uemfs.peer.messages.node import Start
from uemfs.peer.requests import Request


class GetStart(Request[Start]):
    """How the members of its present attempt are started. It is only for the job's owner."""

    tag = "GetStart"
    job: str
