"""A home on NFS that several login nodes share.

NFS's rule for locks is a stand-in, and the other host is a set of namespaces on this one.
"""

import json
import os
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from harness import stand_ins
from harness.cluster import Cluster, finish
from harness.needs import need_program, need_root
from harness.waiting import eventually
from uemfs.daemon.local.processes import UEM
from uemfs.peer import places
from uemfs.peer.authority import Authority

NODE = Path(__file__).parents[2] / "examples/logical_node.sh"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("shared-home")


@pytest.fixture(scope="module")
def calendar(work):
    with pytest.MonkeyPatch.context() as patch:
        calendar = stand_ins.Calendar(patch, work / "python")
        stand_ins.install(patch, work / "python", stand_ins.CALENDAR + stand_ins.NFS_LOCKS)
        yield calendar


@pytest.fixture(scope="module")
def site(work, calendar):
    start = f"until [ -e begin ]; do sleep 0.02; done; {NODE} start"
    (work / "providers.toml").write_text(
        f'[providers.timed]\nkind = "command"\nstart = "{start}"\nstop = "{NODE} stop"\n'
        'time = "2h"\nidle = "0.3s"\n'
    )
    with Cluster(nodes=1, mount=False, options=[f"--providers={work}/providers.toml"]) as cluster:
        yield cluster


def elsewhere(site, *arguments):
    need_root()
    apart = need_program("unshare"), "--uts", "--pid", "--fork", "--mount-proc"
    script = 'echo login2 > /proc/sys/kernel/hostname; exec "$@"'
    return finish(site.spawn(*apart, "sh", "-c", script, "sh", *UEM, *arguments), 1).stderr


def test_another_host_is_told_where_the_cluster_is_and_leaves_it_alone(site):
    here = os.uname().nodename
    for command in "down", "up":
        assert f"is up on {here}; " in elsewhere(site, command, f"--dir={site.dir}")
    config = site.dir / "other.toml"
    config.write_text(f'state = "other"\nsocket = "{site.socket()}"\n')
    assert "on another host" in elsewhere(site, "registry", f"--config={config}")
    assert site.uem("run", "echo", "unharmed").stdout == "unharmed\n"


def test_a_cluster_that_another_host_left_up_is_not_taken_for_down(tmp_path):
    (tmp_path / ".cluster").write_text("{}")
    (tmp_path / ".host").write_text("login2\nanother-boot\n")
    command = [*UEM, "down", f"--dir={tmp_path}"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 1 and "left up on login2" in refused.stderr
    (tmp_path / ".host").unlink()
    subprocess.run(command, check=True)


def test_a_provided_key_ends_with_its_allocation_however_late_that_begins(site, work, calendar):
    def keys():
        issued = Authority(site.dir / "certs").issued()
        return [it for it in issued if it.identity.name.startswith("timed")]

    job = site.start("exec echo late", on="provider=timed", directory="queue")
    (first,) = eventually(keys)
    assert first.expires < datetime.now(UTC) + timedelta(hours=3)
    calendar.go_to_day(1)  # the allocation waits for longer than its key lasts
    try:
        (work / "begin").touch()
        assert site.wait(job) == 0
        eventually(keys, lambda it: len(it) > 1 and all(key.revoked for key in it))
    finally:
        calendar.go_to_day(0)


def test_a_certificate_can_be_revoked(site):
    certs = f"--dir={site.dir}/certs"
    site.uem("cert", "user", "alice", certs)
    site.uem("cert", "revoke", "alice", certs)
    listed = json.loads(site.uem("cert", "list", "--json", certs).stdout)
    assert [it["state"] for it in listed if it["name"] == "alice"] == ["revoked"]


def test_on_a_head_that_is_also_a_node_clients_find_the_registry():
    sockets = places.local_sockets()
    assert sockets.index(places.system_socket("registry")) < sockets.index(places.system_socket())
