"""Between a registry and the nodes that its providers have supplied."""

from typing import NamedTuple

import msgspec

from uemfs.peer.requests import Request

BUNDLE_FORMAT = 1
KEY_TERM_S = 7 * 86400.0  # the most that a node's certificate lasts
KEY_MARGIN_S = 3600.0  # beyond that or its allocation's end, for the start and the leaving


class NodeCert(NamedTuple):
    name: str
    certificate: str


class JoinBundle(msgspec.Struct, frozen=True):
    """What `uem node --provided` reads, as one line of JSON."""

    format: int
    registry: str
    addresses: tuple[str, ...]
    passports: tuple[NodeCert, ...]  # by rank. Release 0.1.0 gave the field this name
    table: dict[str, object]  # more of each daemon's configuration
    provider: str  # MODULE:CLASS, if it has a `granted` of its own
    time_s: float | None
    scratch: str


class RenewKey(Request[bytes]):
    """From a node. Answered with what its certificate file is to hold from now on."""

    tag = "RenewKey"


class Leave(Request[None]):
    """To a node, which then sends its jobs' output and NodeLeft, and exits."""

    tag = "Leave"
    why: str
    if_idle: bool  # EBUSY if it is not; otherwise its jobs are ended
    evict: bool = True  # and those are lost, not killed


class FilePart(NamedTuple):
    """Of one of a member's files."""

    user: str
    key: str
    file: str  # a stream's name; or `member`, which comes last
    offset: int
    data: bytes


class UploadOutput(Request[None]):
    tag = "Bequeath"
    parts: list[FilePart]


class NodeLeft(Request[None]):
    tag = "Farewell"
    why: str
    is_planned: bool  # it was asked to go, or its time is up
    warnings: str  # the end of its log
