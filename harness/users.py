"""Being another user for a moment, which only root can."""

import os
import pwd
from contextlib import contextmanager


@contextmanager
def acting_as(name):
    user = pwd.getpwnam(name)
    os.setegid(user.pw_gid)
    os.seteuid(user.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
