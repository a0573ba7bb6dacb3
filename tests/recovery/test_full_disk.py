"""The disk under a daemon's state fills up. It is a small tmpfs."""

import errno
import shutil
import subprocess
from contextlib import ExitStack, suppress

import pytest

from harness.cluster import Cluster
from harness.needs import need, need_root
from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back


class CrampedCluster(Cluster):
    def up(self):
        self._disks = ExitStack()
        for name in "root", "a":
            disk = self.dir / f".disk-{name}"
            disk.mkdir()
            mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16M", "tmpfs", disk])
            need(mount.returncode == 0, "permission to mount a tmpfs")
            self._disks.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
            self.directory.write_record(self.directory.read_record())
            (self.dir / name).mkdir()
            (self.dir / name / "state").symlink_to(disk)
        super().up()

    def _remove(self):
        self._disks.close()
        super()._remove()

    def fill(self, name):
        """To the last byte, as another program might."""
        path = self.dir / name / "state/filler"
        with open("/dev/zero", "rb") as zeros, suppress(OSError), path.open("ab", 0) as filler:
            shutil.copyfileobj(zeros, filler)
        assert shutil.disk_usage(path).free == 0
        return path


@pytest.fixture
def cramped():
    need_root()
    with CrampedCluster("name=a cpus=4", "name=b cpus=2", mount=False) as cluster:
        yield cluster


def test_a_flood_does_not_fill_a_nodes_disk_and_a_full_one_fails_only_who_needs_it(cramped):
    site = cramped
    quiet = site.start("sh echo early; read status; exit $status", on="name=a")
    eventually(lambda: site.read(f"proc/{quiet}/log/stdout"))
    flood = site.start("exec yes", on="name=a")
    assert site.wait(flood) != 0
    info = site.info(f"proc/{flood}")
    assert (info["state"], "share of the node's disk" in info["reason"]) == ("failed", True)
    assert set(site.read(f"proc/{flood}/stdout").split()) == {"y"}

    needy = site.start("sh echo begun; read line; seq 10000", on="name=a")
    assert eventually(lambda: site.read(f"proc/{needy}/log/stdout")) == "begun\n"
    site.fill("a")
    site.write(f"proc/{needy}/stdin", "\n")
    assert site.wait(needy) != 0
    info = site.info(f"proc/{needy}")
    assert (info["state"], "the node's disk is full" in info["reason"]) == ("failed", True)

    assert site.await_info("nodes/a", state="draining")["reason"] == "its disk is full"
    elsewhere = site.start("sh echo $UEM_NODE", on="prefer:name=a")
    assert site.read(f"proc/{elsewhere}/stdout") == "b\n"
    waiting = Marked(site, on="name=a", directory="queue").open_gate().exec()

    bring_back(site, "a")
    site.write(f"proc/{quiet}/stdin", "5\n")
    assert (site.wait(quiet), site.read(f"proc/{quiet}/stdout")) == (5, "early\n")
    assert site.info(waiting.path)["state"] == "queued"
    site.write(f"proc/{flood}/ctl", "release\n")
    waiting.assert_ran_once()


def test_a_home_with_a_full_disk_refuses_new_jobs_and_sees_the_others_through(cramped):
    site = cramped
    reader = site.start("exec cat", on="name=a")
    blocker = site.start("exec cat", on="name=b/cpus=all")
    with site.connect() as api:
        jobs = [api.submit(["echo", str(it)], on="name=b") for it in range(150)]
        filler = site.fill("root")

        with pytest.raises(OSError, match="the disk of root is full") as refusal:
            site.start("exec true")
        with pytest.raises(OSError, match="input cannot be stored") as failure:
            site.write(f"proc/{reader}/stdin", "lost\n", append=True)
        assert refusal.value.errno == failure.value.errno == errno.ENOSPC

        site.write(f"proc/{blocker}/ctl", "eof\n")
        assert [(it.wait(), it.stdout()) for it in jobs] == [(0, b"%d\n" % n) for n in range(150)]
    bring_back(site, "root")
    filler.unlink()
    site.write(f"proc/{reader}/stdin", "kept\n")
    assert site.read(f"proc/{reader}/stdout") == "kept\n"
    assert site.wait(site.start("exec true")) == 0
