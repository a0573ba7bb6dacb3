"""To any server, for its `metrics` file."""

from uemfs.peer.requests import Request


class GetMetrics(Request[str]):
    tag = "GetMetrics"
