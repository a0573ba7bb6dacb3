"""Who is at the other end of a connection, and whom they may act for."""

import errno
import os
import pwd
from functools import lru_cache
from typing import Literal, NamedTuple

Role = Literal["registry", "node", "admin", "user"]

EVERYONE = "*"  # every user but root, who must be named


class Identity(NamedTuple):
    name: str  # a server's name, or a person's user name
    role: Role
    users: tuple[str, ...]
    path: str = ""  # the part of the tree that a person is confined to, with a leading slash
    is_read_only: bool = False  # only with a path

    @property
    def is_server(self) -> bool:
        return self.role in ("registry", "node")

    def covers(self, user: str) -> bool:
        return user in self.users or (EVERYONE in self.users and user != "root")


@lru_cache(maxsize=4096)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        if uid == os.geteuid():  # containers often run under a number with no name
            return str(uid)
        raise OSError(errno.EACCES, f"user {uid} has no name on this server's host") from None
