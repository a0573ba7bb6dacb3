"""For a helper that root starts on a user's behalf."""

import os
from collections.abc import Sequence


def become(ids: Sequence[int]) -> None:
    """For good: the user, the group and the other groups. With none, stay as we are."""
    if ids:
        uid, gid, *groups = ids
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
