"""Users, looked up by name without holding up the daemon or each other."""

import asyncio
import errno
import os
import pwd
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

_FRESH_S = 2.0  # so long may a change to a user's groups go unnoticed
_LOGIN_PATH = "/usr/local/bin:/usr/bin:/bin"
_ROOT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Account(NamedTuple):
    home: str
    login_environment: dict[str, str]
    credentials: tuple[int, int, list[int]] | None  # uid, gid, groups; None: the daemon's own


class Accounts:
    def __init__(self) -> None:
        self._lookups: dict[str, tuple[float, Future[Account]]] = {}

    async def find(self, user: str) -> Account:
        """Raise OSError(EACCES) if this daemon cannot run jobs as `user`."""
        now = time.monotonic()
        self._lookups = {
            name: (since, lookup)
            for name, (since, lookup) in self._lookups.items()
            if now - since < _FRESH_S or not lookup.done()
        }
        if user not in self._lookups:
            self._lookups[user] = now, _begin(user)
        lookup = self._lookups[user][1]
        return lookup.result() if lookup.done() else await asyncio.wrap_future(lookup)


def _begin(user: str) -> Future[Account]:
    lookup: Future[Account] = Future()
    lookup.set_running_or_notify_cancel()  # one waiter cannot cancel it for the others

    def look_up() -> None:
        try:
            lookup.set_result(_account(user))
        except OSError as error:
            lookup.set_exception(error)

    # Not the loop's executor: a name service that hangs would fill it, and delay the exit.
    threading.Thread(target=look_up, daemon=True).start()
    return lookup


def _account(user: str) -> Account:
    entry = _entry(user)
    credentials = None
    if os.geteuid() == 0:
        credentials = entry.pw_uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid)
    elif entry.pw_uid != os.geteuid():
        cause = f"this node's daemon is not root, so it cannot act as {user!r}"
        raise OSError(errno.EACCES, f"{cause}; have it run by root, or start your own: `uem up`")
    environment = {
        "HOME": entry.pw_dir,
        "USER": entry.pw_name,
        "LOGNAME": entry.pw_name,
        "SHELL": entry.pw_shell or "/bin/sh",
        "PATH": _LOGIN_PATH if entry.pw_uid else _ROOT_PATH,
    }
    return Account(entry.pw_dir or "/", environment, credentials)


def _entry(user: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwnam(user)
    except (KeyError, ValueError):
        if user == str(os.geteuid()):  # containers often run under a number with no name
            home = os.environ.get("HOME", "/")
            return pwd.struct_passwd((user, "", os.geteuid(), os.getegid(), "", home, ""))
        cause = f"the user {user!r} has no account on this node; ask its admin for one"
        raise OSError(errno.EACCES, cause) from None
