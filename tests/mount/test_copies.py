"""Programs that trust a file's size, and programs that walk the tree, through a real mount."""

import errno
import mmap
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.needs import need_program
from harness.waiting import eventually
from tests.mount.mounting import output

SHUTIL = '"$PYTHON" -S -c "import shutil, sys; shutil.copy(*sys.argv[1:])"'
COPIERS = {  # each from $f to $out
    "tar": "tar -cf $out.tar $f; tar -xOf $out.tar > $out",
    "rsync": "rsync $f $out",
    "cp": "cp $f $out",
    "cp -a": "cp -a $f $out",
    "busybox cat": "busybox cat $f > $out",
    "busybox cp": "busybox cp $f $out",
    "busybox tar": "busybox tar -cf $out.tar $f; tar -xOf $out.tar > $out",
    "less": "LESSOPEN= less $f > $out",
    "grep": "grep '' $f > $out",
    "tail": "tail -n 99999 $f > $out",
}
WALKERS = [
    "grep -r --exclude-dir query anything .",
    "tar -cf $OUTSIDE/all.tar --exclude query proc cloud events",
    "rsync -r --exclude query proc cloud events $OUTSIDE/synced",
    "mkdir $OUTSIDE/copied; cp -r proc cloud events $OUTSIDE/copied",
]


@pytest.fixture(autouse=True)
def programs():
    for name in ("rsync", "busybox", "less"):
        need_program(name)


def finished(site, *commands, **options):
    job = site.start(*commands, **options)
    site.wait(job)
    return job


def sent(path, scratch):
    """What `sendfile` gives when nothing has asked for the size."""
    source = os.open(path, os.O_RDONLY)
    try:
        with scratch.open("w+b") as copy:
            while os.sendfile(copy.fileno(), source, None, 1 << 20):
                pass
    finally:
        os.close(source)
    return scratch.read_bytes()


def test_every_kind_of_file_is_copied_whole(site, mount, tmp_path):
    job = finished(site, "exec seq 50000")
    group = finished(site, "exec echo hello", on="num=2")
    tasks = site.start()
    site.write(f"proc/{tasks}/tasks", "echo one\nfalse\n")
    site.wait(tasks)
    assert not (mount / "cloud/cpus=999").exists()  # for `errors`
    paths = ["history", "trace", "info", "status", "errors", "policy/info", f"{group}/stdout"]
    paths += [f"{job}/{name}" for name in ("info", "wait", "events", "stdout", "log/stdout")]
    paths += [f"{tasks}/{name}" for name in ("results", "failed", "task/0/stdout", "task/0/info")]
    paths += [f"proc/query/id={job}/{name}" for name in ("info", "why")]
    copy = tmp_path / "copy"
    for path in paths:
        content = mount.read_directly(path)
        assert content, path
        assert (mount / path).stat().st_size == len(content), path
        assert sent(mount / path, copy) == content, path
        assert shutil.copyfile(mount / path, copy).read_bytes() == content, path
        with (mount / path).open() as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
            assert mapped[:] == content, path
    paths = ["history", f"{job}/info", f"{job}/stdout", f"{tasks}/tasks"]
    for name, script in COPIERS.items():
        mount.sh(f"""
            for f in {" ".join(paths)}; do
                out=$OUTSIDE/copy; rm -f $out; {script}
                cat $f | cmp - $out || {{ echo {name} $f; exit 1; }}
            done
        """)
    counts = mount.sh(f"for f in {' '.join(paths)}; do wc -c < $f; done").split()
    assert counts == [str(len(mount.read_directly(path))) for path in paths]


def test_each_open_has_the_size_and_pages_of_its_own_snapshot(site, mount, tmp_path):
    job = site.start()
    opens = []
    for length in (9000, 20000, 5):
        site.write(
            f"{job}/ctl", "".join(f"tag k{n}={'v' * (length // 20 + 1)}\n" for n in range(20))
        )
        opens.append(
            (os.open(mount / job / "info", os.O_RDONLY), site.read(f"{job}/info").encode())
        )
    site.write(f"{job}/ctl", "tag late=1\n")
    for source, content in opens:
        assert os.fstat(source).st_size == len(content)
        with (tmp_path / "copy").open("wb") as copy:
            os.sendfile(copy.fileno(), source, 0, 1 << 20)
        os.close(source)
        assert (tmp_path / "copy").read_bytes() == content


def test_many_at_once_each_get_a_whole_copy(site, mount, tmp_path):
    """So many contend for a name that some must share an inode."""
    job = finished(site, "exec seq 9000")

    def copy(number):
        name = ("info", "stdout")[number % 2]
        return name, shutil.copyfile(mount / job / name, tmp_path / str(number)).read_bytes()

    with ThreadPoolExecutor(32) as pool:
        copies = set(pool.map(copy, range(64)))
    assert copies == {(name, mount.read_directly(f"{job}/{name}")) for name in ("info", "stdout")}


def test_a_copy_by_the_size_from_before_the_open_fails_if_it_would_be_cut(site, mount):
    info = mount / site.start() / "info"
    size = info.stat().st_size
    site.write(f"{info.parent.name}/ctl", "tag late=1\n")
    source = os.open(info, os.O_RDONLY)
    try:
        with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
            os.read(source, size)
        assert b"late=1\n" in os.read(source, 4096)
    finally:
        os.close(source)


def test_rsync_sees_a_change_that_keeps_the_size(site, mount):
    job = site.start("tag colour=red")
    sync = f"rsync -t --modify-window=-1 {job}/info $OUTSIDE/info; grep colour $OUTSIDE/info"
    assert mount.sh(sync) == "colour=red\n"
    site.write(f"{job}/ctl", "tag colour=tan\n")
    assert mount.sh(sync) == "colour=tan\n"


def test_a_running_jobs_streams_are_awaited_or_refused(site, mount):
    job = site.start("sh echo first; cat")
    eventually(lambda: site.read(f"{job}/log/stdout"))
    for name in ("stdout", "wait", "events", "results"):
        for copier in ("tar", "rsync", "cp -a"):
            script = f"set -e; f={job}/{name} out=$OUTSIDE/refused; {COPIERS[copier]}"
            child = mount.spawn(script)
            assert os.strerror(errno.EAGAIN) in child.communicate()[0]
            assert child.returncode
    readers = {
        f"busybox cat {job}/stdout": "first\nlast\n",
        f"{SHUTIL} {job}/stdout $OUTSIDE/copy; cat $OUTSIDE/copy": "first\nlast\n",
        f"wc -c < {job}/stdout": "11\n",
        f"tail -n 1 {job}/stdout": "last\n",
    }
    children = {script: mount.spawn(script) for script in readers}
    site.await_blocked(f"{job}/stdout", len(readers))
    site.write(f"{job}/stdin", "last\n")
    assert {script: output(child) for script, child in children.items()} == readers


def test_a_job_that_was_given_input_can_be_archived(site, mount):
    job = site.start("exec cat")
    site.write(f"{job}/stdin", "hello\n")
    site.wait(job)
    script = f"""
        set -e; tar -cf $OUTSIDE/job.tar {job}; rsync -r {job}/ $OUTSIDE/job
        cp -a {job} $OUTSIDE/copy
        tar -xOf $OUTSIDE/job.tar {job}/stdin {job}/stdout; cat $OUTSIDE/{{job,copy}}/stdout
    """
    assert mount.sh(script) == "hello\n" * 3


def test_busybox_can_read_an_id(mount):
    script = "id=$(busybox cat clone); echo exec true > $id/ctl; busybox cat $id/wait"
    assert mount.sh(script) == "0\n"


@pytest.mark.parametrize("name", ["history", "trace"])
def test_tail_follows(site, mount, name):
    finished(site, "exec true")
    tail = mount.spawn(f"exec tail -n 1 -s 0.05 -f {name}")
    assert tail.stdout.readline()
    job = finished(site, "exec true")
    assert any(f'"{job}"' in line for line in iter(tail.stdout.readline, ""))


def test_walking_allocates_and_consumes_nothing(site, mount):
    ended = finished(site, "transient", "exec seq 100000")
    running = site.start("transient", "sh seq 100000; cat")
    eventually(lambda: site.read(f"{running}/log/stdout").endswith("\n100000\n"))
    errors = site.read("errors")
    for walker in WALKERS:
        mount.spawn(walker).communicate(timeout=60)
    assert site.read("errors") == errors
    assert (mount.path.parent / "copied/proc" / ended / "stdout").stat().st_size == 588895
    for job in (ended, running):
        assert site.read(f"{job}/log/stdout").split() == [str(n) for n in range(1, 100001)]
    assert int(site.start().rpartition(".")[2]) == int(running.rpartition(".")[2]) + 1
    mount.sh("chmod -R u+w $OUTSIDE/copied $OUTSIDE/synced")


def test_clone_is_a_link_for_walkers_that_open_whatever_else_they_find(site, mount):
    mount.sh("find cloud wait queue -type f -exec cat {} + > /dev/null")
    assert site.ls("proc") == ["clone", "query"]


def test_an_ended_jobs_directory_is_archived_without_complaint(site, mount):
    job = finished(site, "exec echo hello")
    assert mount.sh(f"tar -C proc -cf - {job} | tar -xOf - {job}/stdout") == "hello\n"


def test_a_silent_node_holds_up_no_listing(site, mount):
    job = finished(site, "exec echo hello", on="name=b")
    node = site.daemons()["b"]
    node.send_signal(signal.SIGSTOP)
    try:
        listing = subprocess.run(["ls", "-l", mount / job], capture_output=True, check=True)
        assert b"-r--r----- " in listing.stdout  # so tar would open it, and not store it as empty
    finally:
        node.send_signal(signal.SIGCONT)
