"""Clients that we did not write."""

import hashlib
import subprocess

import py9p
import pytest

from harness.guest import run_on_kernel_mount
from harness.needs import need_program
from harness.ninep_tree import BULK
from harness.waiting import eventually

KERNEL_SCRIPT = """
set -e
cd /mnt
echo $(ls)
echo many/* | wc -w
stat -c '%A %s' hello a/b/../b
md5sum <bulk
echo one >ctl
echo two >>ctl
touch ctl
cat missing 2>&1 || true
mkdir new 2>&1 || true
rm -f file 2>&1 || true
/host/cat stream >/tmp/seen &
until [ -s /tmp/seen ]; do sleep 0.1; done
kill $!
wait
cat /tmp/seen hello
"""


def test_python_9p(served):
    with py9p.Client.connect_unix(served.path) as client:
        client.negotiate()
        client.attach(0)
        client.walk(0, 1, "a/b/c")
        record = client.stat(1)
        assert (record.name, record.length, record.uid, record.mode) == ("c", 5, "root", 0o666)
        client.open(1, py9p.ORDWR | py9p.OTRUNC)
        assert (client.read(1), client.write(1, b"abc")) == (b"deep\n", 3)
        client.clunk(1)
        with pytest.raises(py9p.RemoteError, match="No such file or directory"):
            client.walk(0, 2, "missing")


def diod(served, program, *arguments):
    command = [need_program(program), "-s", served.path, "-a", "/", *arguments]
    return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout


def test_diod(served):
    assert diod(served, "diodcat", "hello", "bulk") == b"hello, world\n" + BULK
    assert diod(served, "diodls", "many").split() == [b"entry%d" % i for i in range(10_000)]
    mode, _, owner, _, size, *_, name = diod(served, "diodls", "-l", "a/b").split()
    assert (mode[:10], owner, size, name) == (b"-rw-rw-rw-", b"root", b"5", b"c")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", ["9p2000.L", "9p2000"])
def test_the_linux_kernel(needs_qemu, served, version):
    done = run_on_kernel_mount(KERNEL_SCRIPT, served.path, version, "aname=v9fs", ["cat"])
    assert [line for line in done.stdout.splitlines() if line != "Terminated"] == [
        " ".join(sorted(served.root.children)),
        "10000",
        "-r--r--r-- 13",
        "dr-xr-xr-x 0",
        f"{hashlib.md5(BULK).hexdigest()}  -",
        "cat: can't open 'missing': No such file or directory",
        "mkdir: can't create directory 'new': Permission denied",
        "rm: can't remove 'file': Permission denied",
        "first",
        "hello, world",
    ]
    ctl = served.root.children["ctl"]
    assert ctl.writes == [b"one\n", b"two\n"]
    assert [access.append for access in ctl.opens] == [False, True]
    eventually(lambda: ctl.closes == [True, True])
