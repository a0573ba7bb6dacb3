"""To a node, for what a job's home would answer, as far as the node's own members go."""

from uemfs.model.commands import Command
from uemfs.peer.messages.home import JobBrief, JobPart, Until
from uemfs.peer.requests import Request


class ListLocalJobs(Request[list[str]]):
    """The jobs that have, or have had, members here."""

    tag = "Guests"


class DescribeLocalJob(Request[JobBrief]):
    tag = "DescribeGuest"
    part: JobPart
    until: Until = "now"


class GetLocalInfo(Request[dict[str, str]]):
    tag = "GuestInfo"
    part: JobPart


class CommandLocalJob(Request[None]):
    tag = "CommandGuest"
    part: JobPart
    command: Command
