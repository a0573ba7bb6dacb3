"""What all messages between daemons have in common."""

import errno
from functools import cache
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import msgspec

from uemfs.peer.identity import EVERYONE, Identity

R = TypeVar("R")

TOP = "^"  # in place of a name: the highest registry that can be reached
NEIGHBOUR = "."  # whoever is at the other end of the link


class Message(msgspec.Struct):
    tag: ClassVar[str]  # its name on the wire. Older daemons know it, so it never changes


class Request(Message, Generic[R], omit_defaults=True):
    """A message whose answer is an `R`."""

    outlives_node: ClassVar[bool] = False  # the top may answer for a provided node that has gone


@cache
def answer_decoder(kind: type[Request[Any]]) -> msgspec.msgpack.Decoder[Any]:
    (answer,) = get_args(kind.__orig_bases__[0])  # type: ignore[attr-defined]
    return msgspec.msgpack.Decoder(answer)


class Caller(NamedTuple):
    """On whose behalf a request is made. With no user, only public facts can be had."""

    user: str = ""
    admin: bool = False

    def as_vouched_by(self, identity: Identity) -> "Caller":
        """What is left of this claim when it comes from that daemon."""
        speaks_for_admins = identity.role == "registry" and EVERYONE in identity.users
        user = self.user if identity.covers(self.user) else ""
        return Caller(user, self.admin and speaks_for_admins)

    def require_user(self) -> str:
        if not self.user:
            raise OSError(
                errno.EACCES,
                "a server on the way may not act for you; to run jobs as root, the certificates"
                " of nodes and registries must name root among their users",
            )
        return self.user

    def require_admin(self, verb: str) -> None:
        if not self.admin:
            raise OSError(
                errno.EACCES,
                f"only an admin may {verb}; do it as root at a registry's socket, such as"
                " --addr /run/uemfs/registry.socket (root at a node's commands that node alone),"
                " or at a registry with an admin's certificate",
            )

    def require_owner(self, job: str, owner: str, or_admin: bool = True) -> None:
        if self.user != owner and not (or_admin and self.admin):
            raise OSError(errno.EACCES, f"the job {job} belongs to {owner}; `uem ps` shows owners")


NOBODY = Caller()
