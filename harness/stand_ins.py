"""Stand-ins for what a test machine lacks. Each is loaded by every Python that a test starts."""

import os

# As flock(2) says of NFS, where it is a lock on the whole file's bytes.
NFS_LOCKS = """
import errno, fcntl, os
_flock = fcntl.flock

def flock(file, operation):
    mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
    unfit = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
    if mode == unfit and not operation & fcntl.LOCK_UN:
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    _flock(file, operation)

fcntl.flock = flock
"""

# The date is as many days ahead as the file `days` beside it has bytes.
# Daemons look at their certificates more often.
CALENDAR = """
import os, sys, time
_time, _days = time.time, os.path.join(os.path.dirname(__file__), "days")
time.time = lambda: _time() + 86400 * os.stat(_days).st_size
if "--config" in sys.orig_argv or "--provided" in sys.orig_argv:
    from uemfs.daemon import certificate
    certificate.CHECK_S = 0.1
"""


def install(monkeypatch, directory, code):
    directory.mkdir(exist_ok=True)
    (directory / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


class Calendar:
    def __init__(self, monkeypatch, directory):
        install(monkeypatch, directory, CALENDAR)
        self._days = directory / "days"
        self._days.touch()

    def go_to_day(self, day):
        os.truncate(self._days, day)
