"""Runs `uem mount`, and programs that use it."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from harness.needs import need_fuse
from harness.waiting import eventually
from uemfs.client.session import Session

UEM = str(Path(sys.executable).with_name("uem"))
TIMEOUT_S = 30


def mounts_on(path):
    """The type of each file system that is mounted there."""
    escaped = str(path).replace(" ", r"\040")
    rows = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    return [row[2] for row in rows if row[1] == escaped]


def is_served(path):
    return mounts_on(path) and os.stat(path)


class Mount:
    """Leaving it ends all that it started, and checks that the mount printed nothing."""

    def __init__(self, path, address, *options):
        need_fuse()
        self.path, self.address = Path(path), str(address)
        self._command = [UEM, "mount", str(path), "--addr", self.address, *options]
        self._log = self.path.with_suffix(".log")
        self._children = []

    def __enter__(self):
        self.path.mkdir(exist_ok=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(TIMEOUT_S)
        finally:
            self.process.kill()
            for child in self._children:
                with child:
                    if child.poll() is None:
                        os.killpg(child.pid, 9)
            if mounts_on(self.path):
                subprocess.run(["fusermount3", "-uz", self.path], check=True)
        assert not (printed := self._log.read_text()), printed

    def __truediv__(self, name):
        return self.path / name

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stderr=log)
        eventually(lambda: self.process.poll() is not None or is_served(self.path))
        assert self.process.poll() is None, self._log.read_text()

    def read_directly(self, path):
        with contextlib.closing(Session(self.address)) as session:
            return session.read_file(path)

    def spawn(self, script, shell="bash", **options):
        """Start a script in the mount's root. OUTSIDE is a directory outside it."""
        child = subprocess.Popen(
            [shell, "-c", f'cd "$ROOT"; {script}'],
            env={**os.environ, "ROOT": str(self.path), "OUTSIDE": str(self.path.parent)}
            | {"LC_ALL": "C", "PYTHON": sys.executable},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="surrogateescape",
            process_group=0,
            **options,
        )
        self._children.append(child)
        return child

    def sh(self, script, shell="bash", **options):
        """All that a script prints, errors included. It stops at its first failure."""
        return output(self.spawn(f"set -e; {script}", shell, **options))


def output(child, status=0):
    printed = child.communicate(timeout=TIMEOUT_S)[0]
    assert child.returncode == status, printed
    return printed


def status_of(pid, key):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line.split()[1] for line in lines if line.startswith(f"{key}:"))


def wakeups(pid):
    """How often the threads that are alive now have gone to sleep."""
    total = 0
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError):
            total += int(status_of(f"{pid}/task/{thread}", "voluntary_ctxt_switches"))
    return total
