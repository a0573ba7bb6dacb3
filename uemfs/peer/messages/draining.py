"""About whether a node can be switched off."""

from uemfs.peer.requests import Request


class JobsInUse(Request[list[str]]):
    """To a home: those of the jobs that have not ended, or that a client still holds."""

    tag = "JobsInUse"
    jobs: list[str]


class ReviewDrain(Request[None]):
    """To a node that is draining: bring your record up to date."""

    tag = "ReviewDrain"
