"""To a node, for what a job's home would answer, as far as the node's own members go."""

from uemfs.model.commands import Command
from uemfs.peer.messages.home import Brief, Part, Until
from uemfs.peer.requests import Request


class Guests(Request[list[str]]):
    """The jobs that have, or have had, members here."""


class DescribeGuest(Request[Brief]):
    part: Part
    until: Until = "now"


class GuestInfo(Request[dict[str, str]]):
    part: Part


class CommandGuest(Request[None]):
    part: Part
    command: Command
