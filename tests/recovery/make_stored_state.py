"""Make the state directories that every later release must open. As root:

    python -m tests.recovery.make_stored_state

Once a format has been released its directories must never be made again.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from harness.cluster import Cluster
from harness.waiting import eventually
from uemfs.daemon.local import processes
from uemfs.daemon.local.directory import ClusterDirectory
from uemfs.store.database import FORMAT

STORED = Path(__file__).with_name("stored")
NODES = "name=a cpus=4", "name=b cpus=4"
SETTINGS = {"retention": "36500d"}

_LEFT_OUT = shutil.ignore_patterns("lock", "ballast", "era", "sockets")
_NEUTRAL_PLACE = "/mnt"


class _NeutralCluster(Cluster):
    """Its path is stored in its records, and so must say nothing of this machine."""

    def up(self):
        shutil.rmtree(self.dir)
        self.directory = ClusterDirectory(f"{_NEUTRAL_PLACE}/cluster")
        self.dir = self.directory.path
        super().up()


def fill(site):
    """test_stored_state.py relies on the ids, which follow from this order."""
    assert site.wait(site.start("tag name=first", "sh echo out; echo err >&2", on="name=a")) == 0
    assert site.wait(site.start("sh exit 3", on="name=b/mem=64M/time=1h")) == 3
    group = site.start("label", "exec cat", on="num=2")
    for rank, line in (1, "one\n"), (0, "zero\n"):
        site.write(f"proc/{group}/{rank}/stdin", line)
        eventually(lambda line=line: line in site.read(f"proc/{group}/log/stdout"))
    assert site.wait(group) == 0
    tasks = site.start(on="name=a")
    site.write(f"proc/{tasks}/tasks", "echo task\nexit 4\n")
    assert site.wait(tasks) == 1
    site.start("env WORD=queued", "retry 1", "sh echo $WORD", on="gate=open", directory="queue")
    running = site.start("sh echo begun; cat", on="name=a")
    eventually(lambda: site.read(f"proc/{running}/log/stdout"))
    assert site.wait(site.start("sh echo at home", on="name=a", home="a")) == 0

    site.write("nodes/a/ctl", "tag shelf=top\n")
    site.write("nodes/b/ctl", "drain new fans\nreserve daemon 2200-01-01T00:00Z +1d\n")
    site.write("ctl", "tag owner=physics\nview shelves shelf\n")
    site.write("policy/ctl", "place spread\ndiscipline fcfs\n")


def keep(site, target):
    daemons = site.daemons()
    processes.end(list(daemons.values()))
    shutil.rmtree(target, ignore_errors=True)
    for name in daemons:
        shutil.copytree(site.dir / name / "state", target / name, ignore=_LEFT_OUT)
    for path in target.rglob("*.db"):
        with closing(sqlite3.connect(path)) as database:
            database.execute("VACUUM")


def main():
    if sys.argv[1:] != ["--alone"]:
        again = [sys.executable, "-m", __spec__.name, "--alone"]
        return subprocess.run(["unshare", "--mount", *again]).returncode
    for point in _NEUTRAL_PLACE, "/sys/fs/cgroup":  # members' records name their cgroups
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", point], check=True)
    os.environ.clear()  # jobs store their caller's
    os.environ["PATH"] = "/usr/bin:/bin"
    os.chdir("/")
    with _NeutralCluster(*NODES, settings=SETTINGS, mount=False) as site:
        fill(site)
        keep(site, STORED / f"format-{FORMAT}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
