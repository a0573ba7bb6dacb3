"""Mounts of one directory of the tree, by `uem mount --path`, fstab and `uem relay`."""

import errno
import os
import signal
import stat
import subprocess

import pytest

from harness.cluster import UEM, finish
from harness.hosted_cluster import HostedCluster
from harness.needs import need_fuse, need_program
from harness.waiting import eventually
from tests.mount.mounting import Mount

RACK = "views/phys/root/rack1"
# mount(8) clears PATH. These mounts are in a namespace of their own, and end with the script.
WORKSTATION = """
mount -t tmpfs none /usr/local/sbin
ln -s "$UEM" /usr/local/sbin/uemfs
trap 'umount -q rack spare || :' EXIT
mount -T fstab -a
mount -T fstab -a
findmnt -no SOURCE,FSTYPE rack
echo $(ls rack)
echo drain a fan > rack/n1/ctl
grep ^reason= rack/n1/info
cat rack/clone 2>&1 || :
ls rack/n2 2>&1 || :
echo ready
until [ -d rack/n3 ]; do sleep 0.05; done

mount -t fuse.uemfs -o ro,cert=rack.pem "$ADDR/$RACK/n1" spare
cut -d' ' -f1 spare/status
(echo resume > spare/ctl) 2>&1 | grep -o 'Read-only.*'
umount spare
mount -t fuse.uemfs -o cert=rack.pem "$ADDR/nodes" spare 2>&1 | grep -o 'confined to [^,]*'
mount -t fuse.uemfs -o cret=rack.pem "$ADDR" spare 2> /dev/null || echo refused
"""


def test_a_request_as_a_mount(site, tmp_path):
    with Mount(tmp_path / "mnt", site.socket(), "--path", "/cloud/os=mos/") as mount:
        script = "id=$(cat clone); echo 'sh echo $UEM_NODE' > $id/ctl; cat $id/stdout; echo $id"
        node, job = mount.sh(script).split()
        assert node == "a"
    with Mount(tmp_path / "mnt", site.socket(), "--path", f"proc/{job}") as mount:
        assert mount.sh("test ! -L events; cat wait; tar -cf - stdout | tar -xOf -") == "0\na\n"


def test_a_read_only_mount_makes_no_job_and_outlasts_its_matches(site, tmp_path):
    site.write("nodes/b/ctl", "tag shelf=top\n")
    with Mount(tmp_path / "mnt", site.socket(), "--path=cloud/shelf=top", "--read-only") as mount:
        for name, mode in ("clone", "r"), ("b/clone", "r"), ("b/ctl", "w"):
            with pytest.raises(OSError) as caught, open(mount / name, mode):
                pass
            assert caught.value.errno == errno.EROFS
        assert "b" in os.listdir(mount.path)
        site.write("nodes/b/ctl", "untag shelf\n")
        eventually(lambda: os.listdir(mount.path), lambda names: not names)
        site.write("nodes/a/ctl", "tag shelf=top\n")
        eventually(lambda: "a" in os.listdir(mount.path))
    site.write("nodes/a/ctl", "untag shelf\n")


@pytest.mark.parametrize(
    ("path", "fault"), [("nodes/x=1", "no node is named"), ("info", "is a file")]
)
def test_a_wrong_path_is_refused(site, tmp_path, path, fault):
    need_fuse()
    assert fault in site.uem("mount", tmp_path, "--path", path, status=1).stderr


def test_a_rack_on_a_workstation():
    need_fuse()
    need_program("mount.fuse3")
    with HostedCluster(nodes=3, cpus=1, racks=2, settings={}) as cluster:
        host, home, address = cluster._network.add_host(), cluster.scratch, cluster.info()["addr"]
        env = {"UEM": UEM, "ADDR": address, "RACK": RACK, "LIBMOUNT_UTAB": str(home / "utab")}
        cluster.uem("cert", "admin", "root", "--dir=../certs", "--path", RACK, "--out=rack.pem")
        for name in "rack", "spare":
            (home / name).mkdir()
        line = f"{address}/{RACK} {home}/rack fuse.uemfs _netdev,nofail,cert={home}/rack.pem 0 0\n"
        (home / "fstab").write_text(line)
        cluster.kill("n3")
        cluster.await_info("nodes/n3", state="down")
        cluster.write("ctl", "forget n3\n")

        argv = host.command(["unshare", "--mount", "sh", "-ec", WORKSTATION])
        shell = cluster.spawn(*argv, env=env, stderr=subprocess.STDOUT)
        seen = []
        while (said := shell.stdout.readline()) not in ("ready\n", ""):
            seen.append(said.rstrip("\n"))
        cluster.restart("n3")
        assert seen + finish(shell).stdout.splitlines() == [
            f"{address}/{RACK} fuse.uemfs",
            "ctl info jobs n1 status",
            "reason=a fan",
            "cat: rack/clone: Permission denied",
            "ls: cannot access 'rack/n2': No such file or directory",
            *("n1", "Read-only file system", f"confined to /{RACK}", "refused"),
        ]
        assert cluster.info("nodes/n1")["state"] in ("draining", "drained")

        socket, argv = home / "relay", host.command([UEM, "relay", "relay", "--addr", address])
        relay = cluster.spawn(*argv, env={"UEM_CERT": "rack.pem"})
        eventually(lambda: cluster.uem("ls", "--addr", socket, status=None).stdout)
        assert stat.S_IMODE(socket.stat().st_mode) == 0o600

        def diod(program, *arguments):
            command = [need_program(program), "-s", socket, "-a", RACK, *arguments]
            return subprocess.run(command, capture_output=True, text=True).stdout

        assert sorted(diod("diodls").split()) == ["ctl", "info", "jobs", "n1", "n3", "status"]
        assert "reason=a fan\n" in diod("diodcat", "n1/info")
        assert not diod("diodcat", "../rack2/n2/info")
        relay.send_signal(signal.SIGTERM)
        assert finish(relay).stderr == "" and not socket.exists()
