"""Clients that we did not write, on real daemons."""

import getpass
import subprocess

import py9p
import pytest

from harness.cluster import UEM
from harness.guest import run_on_kernel_mount
from harness.needs import need_program
from harness.ninep_wire import Wire
from harness.waiting import eventually
from uemfs.ninep import codec

KERNEL_SESSION = """
set -e
cd /mnt
echo $(ls nodes)
cd cloud/os=mos/lwkcpus=12/num=2
id=$(cat clone)
echo 'sh echo $UEM_RANK on $UEM_NODE; cat; exit 3' > $id/ctl
: > /tmp/seen
/host/cat $id/stdout >> /tmp/seen &
until [ "$(wc -l < /tmp/seen)" = 2 ]; do sleep 0.1; done
echo one >> $id/stdin
echo two > $id/stdin
wait
sort /tmp/seen; cat $id/wait; grep ^state= $id/info

for name in stdout wait events info; do
    tar -cf /tmp/copy.tar $id/$name; tar -xOf /tmp/copy.tar | cmp - $id/$name
done

exec 3<>clone
held=$(cat <&3)
echo signal TERM 2>&1 >&3 | grep -o 'No such .*'
echo exce true 2> /dev/null >&3 || tail -n 1 /mnt/errors | grep -o exce
exec 3>&-
test ! -d /mnt/proc/$held
ls /mnt/cloud/os=plan9 2>&1 || true
"""
KERNEL_WALK = """
/host/grep -rs anything /mnt/cloud /mnt/proc/$id || true
test $(cat clone) = ${held%.*}.$((${held##*.} + 1))
"""
# The guest has one connection, on which a second mount starts afresh.
KERNEL_VIEW = """
cd /; umount /mnt
mount -t 9p -o "$(cat /options):ro:views/phys/root/root" server /mnt 5<>/replies 6<>/requests
echo $(ls /mnt)
cut -d' ' -f1,2 /mnt/c/status
(echo drain > /mnt/c/ctl) 2>&1 | grep -o 'Read-only.*'
"""


def test_python_9p_runs_a_job(cluster):
    def opened(fid, path, mode=py9p.OREAD):
        client.walk(0, fid, path)
        client.open(fid, mode)
        return fid

    with py9p.Client.connect_unix(cluster.socket()) as client:
        client.negotiate()
        client.attach(0)
        clone = opened(1, "cloud/os=mos/lwkcpus=8/clone", py9p.ORDWR)
        job = client.read(clone).decode().strip()
        with pytest.raises(py9p.RemoteError, match="Invalid argument"):
            client.write(clone, b"exce true\n")
        client.write(clone, b"sh echo hello from $UEM_NODE; exit 3\n")
        assert client.read(opened(2, f"proc/{job}/wait")) == b"3\n"
        assert client.read(opened(3, f"proc/{job}/stdout")) == b"hello from c\n"
        assert client.read(3, offset=13) == b""
        client.clunk(clone)
    assert job not in cluster.ls("proc")


@pytest.mark.parametrize("server", ["root", "d"])
def test_diod_lists_and_reads(cluster, server):
    def diod(program, *arguments):
        command = [need_program(program), "-s", cluster.socket(server), "-a", "/", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    job = cluster.start("exec seq 50000")
    jobs = set(cluster.ls("proc"))
    assert diod("diodls", "nodes").split() == ["a", "b", "c", "d"]
    assert "clone" in diod("diodls", "-l", "cloud/os=mos").split()
    assert str(len(cluster.read("status", via=server))) in diod("diodls", "-l", "status").split()
    assert "lwkcpus=8" in diod("diodcat", "nodes/c/info").split()
    numbers = diod("diodcat", f"proc/{job}/stdout", f"proc/{job}/wait").split()
    assert numbers == [*map(str, range(1, 50001)), "0"]
    assert set(cluster.ls("proc")) <= jobs


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", ["9p2000.L", "9p2000"])
def test_the_linux_kernel_runs_a_job(needs_qemu, cluster, version, tmp_path):
    """Through `uem relay`, and so over TLS."""
    socket, certificate = tmp_path / "relay", str(tmp_path / "user.pem")
    cluster.uem("cert", "user", getpass.getuser(), "--dir=../certs", "--out", certificate)
    address = cluster.info()["addr"].split(",")[0]
    cluster.spawn(UEM, "relay", socket, "--addr", address, env={"UEM_CERT": certificate})
    eventually(socket.exists)
    script = KERNEL_SESSION + KERNEL_WALK * (version == "9p2000.L") + KERNEL_VIEW
    done = run_on_kernel_mount(script, socket, version, "aname=v9fs", ["cat", "grep"])
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines() == [
        "a b c d",
        *("0 on a", "1 on b", "one", "one", "two", "two", "3", "state=failed"),
        "No such process" if version == "9p2000.L" else "No such device or address",
        "exce",
        "ls: /mnt/cloud/os=plan9: No such file or directory",
        *("a b c ctl d info jobs status why", "c up", "Read-only file system"),
    ]


@pytest.mark.parametrize("server", ["root", "a"])
def test_a_malformed_message_is_named_and_leaks_nothing(cluster, server):
    wire = Wire(cluster.socket(server), aname=None)
    with wire.socket:
        wire.call(codec.TATTACH, 0, codec.NO_FID, "", "", codec.NO_UID)
        wire.open("cloud/name=a/cpus=all/clone", codec.READ_AND_WRITE)
        wire.socket.sendall(codec.HEADER.pack(codec.HEADER.size + 2, codec.TREAD, 7) + b"\0\0")
        assert "ends before its last field" in wire.receive()[2][1]
        assert cluster.info("nodes/a", via=server)["cpus_free"] == "0"
        wire.socket.sendall(codec.HEADER.pack(3, codec.TWRITE, 7))
        assert "no room for a header" in wire.receive()[2][1]
        assert wire.receive() is None
    cluster.await_idle()
    assert "ends before its last field" in cluster.read("errors", via=server)
