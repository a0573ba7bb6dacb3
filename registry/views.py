"""The views that users define. The top registry keeps them, so every server shows the same."""

import errno
import re
from typing import NamedTuple

from uemfs.model.tags import checked_key
from uemfs.peer.mesh import Origin
from uemfs.peer.messages.registry import BUILT_IN_VIEWS, DefineView, Views
from uemfs.store.database import Database

MAX_VIEWS_PER_USER = 64
MAX_VIEW_KEYS = 16

_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


class _ViewRecord(NamedTuple):
    owner: str
    keys: tuple[str, ...]


class ViewStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._views = database.setting("views", dict[str, _ViewRecord], {})

    async def names(self, request: Views, origin: Origin) -> dict[str, tuple[str, ...]]:
        return {name: view.keys for name, view in sorted(self._views.items())}

    async def define(self, request: DefineView, origin: Origin) -> None:
        caller, name = origin.caller, request.name.lower()
        user = caller.user if caller.admin else caller.require_user()
        views = dict(self._views)
        earlier = views.pop(name, None)
        if name in BUILT_IN_VIEWS:
            raise OSError(errno.EINVAL, f"the view {name} is built in; choose another name")
        if earlier and earlier.owner != user and not caller.admin:
            raise OSError(errno.EACCES, f"the view {name} is {earlier.owner}'s; use another name")
        if request.keys:
            views[name] = _ViewRecord(user, _checked(name, request.keys))
        elif not earlier:
            raise OSError(errno.ENOENT, f"there is no view {name!r}; `ls views` lists them")
        if sum(view.owner == user for view in views.values()) > MAX_VIEWS_PER_USER:
            raise OSError(
                errno.EDQUOT, f"a user may define {MAX_VIEWS_PER_USER} views; `unview` one"
            )
        self._database.save("views", views)
        self._views = views


def _checked(name: str, keys: tuple[str, ...]) -> tuple[str, ...]:
    if len(keys) > MAX_VIEW_KEYS:
        raise OSError(errno.E2BIG, f"a view may have {MAX_VIEW_KEYS} keys")
    if not _NAME.fullmatch(name):
        raise OSError(
            errno.EINVAL, f"{name!r} cannot name a view; use up to 63 letters, digits, '_' and '-'"
        )
    try:
        return tuple(map(checked_key, keys))
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None
