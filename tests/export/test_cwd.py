"""`proc/ID/RANK/cwd/`, with real tools and two real users."""

import errno
import os
import shutil
import sys

import pytest

from harness.needs import need_program, need_root
from harness.users import acting_as
from harness.waiting import eventually
from uemfs.export.beneath import Beneath
from uemfs.export.file_server import FileServer
from uemfs.ninep import codec

OWNER, OTHER = "daemon", "nobody"  # every Linux system has them


@pytest.fixture
def place(cluster, request):
    (path := cluster.scratch / request.node.name[:40]).mkdir()
    return path


def errno_of(call, *arguments):
    with pytest.raises(OSError) as caught:
        call(*arguments)
    return caught.value.errno


def test_tail_grep_and_rsync_reach_each_ranks_files(cluster, place):
    need_program("rsync")
    for rank in "01":
        (place / rank / "deep").mkdir(parents=True)
    for name in "ctl", "clone", ".clone", "wait", "info", "stdout", "deep/a b", "\udcff":
        (place / "0" / name).write_bytes(os.fsencode(name))
    (place / "0/large").write_bytes(os.urandom(3_000_000))
    (place / "0/large").chmod(0o750)
    os.utime(place / "0/large", (1e9, 1e9))
    script = "sh echo rank $UEM_RANK > log; echo ready; read -r line; echo $line >> log"
    job = cluster.start(f"dir {place}/%{{rank}}", script, on="num=2")
    eventually(lambda: cluster.read(f"proc/{job}/log/stdout") == "ready\nready\n")
    assert cluster.sh(f"grep -h rank proc/{job}/*/cwd/log") == "rank 0\nrank 1\n"
    assert "cwd" not in cluster.sh(f"ls -Ra proc/{job}; find proc/{job}")
    tail = cluster.spawn("tail", "-s", "0.1", "-f", f"{cluster.root}/proc/{job}/1/cwd/log")
    assert tail.stdout.readline() == "rank 1\n"
    cluster.write(f"proc/{job}/stdin", "more\n")
    assert tail.stdout.readline() == "more\n"
    cluster.wait(job)
    cluster.sh(f"rsync -a proc/{job}/0/cwd/ {place}/copy")
    assert cluster.sh(f"diff -r {place}/0 {place}/copy; rsync -ani {place}/0/ {place}/copy") == ""

    cwd = cluster.root / f"proc/{job}/0/cwd"
    for change in (cwd / "ctl").write_text, (cwd / "new").write_text:
        assert errno_of(change, "text") == errno.EROFS
    with (cwd / "large").open("rb", buffering=0) as file:
        (place / "0/log").rename(place / "0/large")
        assert errno_of(file.read, 10) == errno.ESTALE


def test_only_the_owner_reads_it_as_the_owner_and_nothing_outside(cluster, place):
    need_root()
    (own := place / "own").mkdir()
    (place / "outside").write_text("beside it")
    (own / "mine").write_text("mine")
    (own / "roots").write_text("swordfish")
    (own / "roots").chmod(0o660)
    for name, target in {"up": "..", "near": "../outside", "far": "/etc/passwd"}.items():
        (own / name).symlink_to(target)
    os.mkfifo(own / "pipe")
    os.mknod(own / "device", 0o20666, os.makedev(1, 5))
    shutil.chown(own, OWNER)
    with acting_as(OWNER):
        owner = cluster.connect()
    with acting_as(OTHER):
        other = cluster.connect()
    with owner, other, cluster.connect() as admin:
        job = owner.read("wait/clone").decode().strip()
        cwd = f"proc/{job}/0/cwd"
        assert errno_of(owner.ls, cwd) == errno.ENOENT
        owner.write(f"proc/{job}/ctl", f"dir {own}\nexec sleep 1d\n")
        assert sorted(owner.ls(cwd)) == ["mine", "roots"]
        assert owner.read(f"{cwd}/mine") == b"mine"
        refused = dict.fromkeys(("roots", "pipe", "device"), errno.EACCES)
        refused |= dict.fromkeys(("near", "far", "up/outside"), errno.ELOOP)
        refused["../outside"] = errno.ENOENT
        assert {name: errno_of(owner.read, f"{cwd}/{name}") for name in refused} == refused
        at_node = f"nodes/{cluster.info(f'proc/{job}')['nodes']}/{cwd}"
        assert owner.read(f"{at_node}/mine") == b"mine"
        for stranger in other, admin:
            for path in cwd, at_node:
                assert errno_of(stranger.ls, path) == errno.EACCES
                for name in "mine", "near", "far", "up/outside", "absent":
                    assert errno_of(stranger.read, f"{path}/{name}") == errno.EACCES


def test_a_read_that_hangs_holds_up_nothing_else(cluster, place):
    """An open waits while another process holds a lease on the file, here until it dies."""
    (place / "leased").write_text("at last")
    (place / "free").write_text("at once")
    job = cluster.start(f"dir {place}", "exec true")
    lease = (
        "import fcntl, signal; signal.signal(signal.SIGIO, lambda *_: print(flush=True));"
        "f = open('leased', 'r+'); fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK);"
        "print(flush=True); input()"
    )
    holder = cluster.spawn(sys.executable, "-c", lease, cwd=place)
    assert holder.stdout.readline() == "\n"
    reader = cluster.spawn("cat", f"{cluster.root}/proc/{job}/0/cwd/leased")
    assert holder.stdout.readline() == "\n"
    assert cluster.read(f"proc/{job}/0/cwd/free") == "at once"
    holder.kill()
    assert reader.stdout.read() == "at last"


def test_a_read_only_file_server_changes_nothing(tmp_path):
    (tmp_path / "file").write_text("kept")
    server = FileServer(Beneath(str(tmp_path)), read_only=True)

    def ask(kind, *fields):
        return codec.LINUX.decode(server.serve(codec.LINUX.encode(kind, 0, fields)))[2]

    ask(codec.TATTACH, 0, codec.NO_FID, "", "", 0)
    ask(codec.TWALK, 0, 1, ["file"])
    assert ask(codec.TLOPEN, 1, codec.LINUX_TRUNCATE) == (errno.EROFS,)
    assert ask(codec.TLOPEN, 1, codec.WRITE_ONLY) == (errno.EROFS,)
    assert ask(codec.TUNLINKAT, 0, "file", 0) == (errno.EROFS,)
    assert (tmp_path / "file").read_text() == "kept"
