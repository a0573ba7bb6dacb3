"""A daemon starts where it would be wrong to give up its state."""

import socket

import pytest

from harness.needs import need_root
from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back
from tests.recovery.test_full_disk import CrampedCluster
from uemfs.daemon.config import from_table
from uemfs.store.database import Database


def test_daemons_start_on_a_full_disk_with_their_ballast_and_without():
    need_root()
    with CrampedCluster("name=a cpus=4", mount=False) as site:
        job = Marked(site).exec().running()
        site.write(f"{job.path}/ctl", "tag stage=1\n")
        site.await_info(job.path, stage=1)
        for is_killed in False, True:  # a clean stop deletes the write-ahead log
            for name, daemon in site.daemons().items():
                if is_killed:
                    site.kill(name)
                else:
                    daemon.terminate()
                    eventually(lambda name=name: name not in site.daemons())
                site.fill(name)
            bring_back(site, "root", "a")
            assert site.info(job.path)["state"] == "running"
        for name in "root", "a":
            (site.dir / name / "state/filler").unlink()
        job.open_gate().assert_ran_once()


def test_a_daemon_keeps_its_name_when_its_host_is_renamed(tmp_path, monkeypatch):
    def name_on(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        return from_table({"state": "state", "socket": "/s"}, tmp_path / "node.toml", "node").name

    Database(tmp_path / "state", name_on("before")).close()
    assert name_on("after") == "before"
    with pytest.raises(OSError, match='set name = "before" to go on'):
        Database(tmp_path / "state", "after")
