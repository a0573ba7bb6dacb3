"""A real mount of a tree in memory, in which a test can hold up any request."""

import errno
import os
import signal
import subprocess
import time

import pytest

from harness.needs import need
from harness.ninep_tree import BULK, Directory, Memory, Served
from harness.waiting import eventually
from tests.mount.mounting import TIMEOUT_S, UEM, Mount, mounts_on, output, status_of, wakeups
from uemfs.ninep.incomplete import Incomplete

BLOCKED = {
    "open": "exec cat file",
    "read": "exec cat file",
    "write": "exec /bin/echo hello > file",
    "walk": "exec cat slow/name",
}


@pytest.fixture
def tree(tmp_path):
    served = Served(tmp_path / "socket")
    yield served
    served.stop()


@pytest.fixture
def mount(tree, tmp_path):
    with Mount(tmp_path / "a mount", tree.path) as mounted:
        yield mounted


def block(tree, mount, action, script=None, file=None):
    file = file or (tree.slow if action == "walk" else tree.file)
    file.hold(action)
    child = mount.spawn(script or BLOCKED[action])
    eventually(lambda: file.waiting)
    return child


def add_clone(tree):
    clone, ctl = Memory(b"home.1\n"), Memory()
    tree.root.children.update(clone=clone, proc=Directory(**{"home.1": Directory(ctl=ctl)}))
    return clone, ctl


def test_reads_honour_offsets(mount):
    with open(mount / "bulk", "rb", buffering=0) as file:
        for offset in (2_000_000, 5, 6, 1_234_567, len(BULK) - 3):
            assert os.pread(file.fileno(), 100, offset) == BULK[offset : offset + 100]
        assert file.read() == BULK


def test_small_reads_of_a_long_file_become_large_ones(tree, mount):
    assert mount.sh("dd if=bulk bs=4k status=none | wc -c") == f"{len(BULK)}\n"
    assert tree.bulk.reads < 12


def test_append_is_passed_on_and_write_offsets_are_not(tree, mount):
    mount.sh("echo a > file; echo b >> file; echo c | dd of=file bs=9 seek=5 status=none")
    assert [access.append for access in tree.file.opens] == [False, True, False]
    assert tree.file.writes == [b"a\n", b"b\n", b"c\n"]


def test_names_are_never_cached(tree, mount):
    directory = tree.root.children["a"]
    for _ in range(2):
        assert not (mount / "a/new").exists()
        directory.children["new"] = Memory()
        assert (mount / "a/new").exists()
        del directory.children["new"]


def test_a_listing_that_lacks_entries_gives_the_rest_and_fails(tree, mount):
    async def entries():
        raise Incomplete(errno.EHOSTDOWN, "one is away", await tree.root.children["many"].entries())

    tree.root.children["a"].entries = entries
    complaint, *names = output(mount.spawn("ls a"), 2).splitlines()
    assert (len(names), complaint.rpartition(": ")[2]) == (10_000, "Host is down")


def test_the_tree_cannot_be_reshaped_even_where_a_call_is_blocked(tree, mount):
    block(tree, mount, "read")
    printed = mount.sh("! rm file; ! mv file other; ! mkdir new; ! ln -s file link; ! echo > new")
    assert printed.count("Operation not permitted") == 4
    assert printed.endswith("new: No such file or directory\n")


def test_what_programs_ask_about_files(tree, mount):
    mount.sh("""
        test -r hello; test -w ctl; test -x a
        test ! -w hello; test ! -r ctl; test ! -x hello
        df .; touch file; chmod 600 file; truncate -s 0 file; cp -p hello file; sync file
    """)
    assert tree.file.writes == [b"hello, world\n"]
    assert len(os.listdir(mount / "many")) == 10_000
    with pytest.raises(OSError, match=os.strerror(errno.ENOTSUP)):
        os.getxattr(mount / "hello", "user.colour")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_a_signal_ends_any_blocked_call(tree, mount, number):
    for action in BLOCKED:
        child = block(tree, mount, action)
        child.send_signal(number)
        output(child, -number)
        if action != "walk":
            eventually(lambda action=action: action in tree.file.cancelled)
            tree.release(tree.file, action)


@pytest.mark.parametrize("action", ["open", "read", "write"])
def test_ctrl_c_works_while_the_server_hangs(tree, mount, action):
    child = block(tree, mount, action)
    tree.call(tree.transport.pause_reading)
    child.send_signal(signal.SIGINT)
    output(child, -signal.SIGINT)
    assert not tree.disconnections
    tree.call(tree.transport.resume_reading)
    eventually(lambda: tree.file.cancelled)


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_harmless_signals_leave_an_open_in_its_place(tree, mount, shell):
    tree.file.hold("open")
    child = mount.spawn("trap : CHLD WINCH CONT; read line < file; echo $line", shell)
    eventually(lambda: tree.file.waiting)
    for name in ("CHLD", "WINCH", "STOP", "CONT", "TSTP", "CONT"):
        child.send_signal(signal.Signals[f"SIG{name}"])
        time.sleep(0.1)  # nothing should happen, so there is nothing to wait for
    tree.release(tree.file, "open")
    assert output(child) == "content\n"
    assert tree.file.cancelled == []


def test_ctrl_c_is_noticed_after_a_harmless_signal(tree, mount):
    child = block(tree, mount, "open")
    child.send_signal(signal.SIGWINCH)
    child.send_signal(signal.SIGSTOP)
    child.send_signal(signal.SIGCONT)
    time.sleep(0.1)
    child.send_signal(signal.SIGINT)
    output(child, -signal.SIGINT)


def test_ctrl_z_stops_a_reader_which_then_goes_on(tree, mount):
    child = block(tree, mount, "read")
    for stops in (1, 2):
        child.send_signal(signal.SIGTSTP)
        eventually(lambda: status_of(child.pid, "State") == "T")
        eventually(lambda stops=stops: tree.file.cancelled == ["read"] * stops)
        child.send_signal(signal.SIGCONT)
        eventually(lambda: tree.file.waiting == 1)
    tree.release(tree.file, "read")
    assert output(child) == "content\n"


@pytest.mark.parametrize("action", ["open", "read", "write"])
def test_a_program_can_set_an_alarm_on_a_blocked_call(tree, mount, action):
    program = """
import os, signal
signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
file = os.open("file", os.O_RDWR); os.read(file, 1); os.write(file, b"x")"""
    child = block(tree, mount, action, f"""exec "$PYTHON" -c '{program}'""")
    child.send_signal(signal.SIGALRM)
    output(child, 7)
    eventually(lambda: tree.file.cancelled == [action])


def test_a_job_that_comes_just_after_ctrl_c_is_released(tree, mount):
    clone, ctl = add_clone(tree)
    clone.stubborn.add("open")
    child = block(tree, mount, "open", "exec cat clone", clone)
    child.send_signal(signal.SIGINT)
    output(child, -signal.SIGINT)
    eventually(lambda: ctl.writes == [b"release\n"] and clone.closes)


def test_a_slow_lookup_holds_up_no_other(tree, mount):
    block(tree, mount, "walk")
    mount.spawn("cat slow/other")
    eventually(lambda: tree.slow.waiting == 2)


def test_a_blocked_writer_holds_up_no_other(tree, mount):
    stdin = tree.root.children["stdin"] = Memory()
    block(tree, mount, "write", "echo first > stdin", stdin)
    second = mount.spawn("exec /bin/echo second > stdin")
    eventually(lambda: stdin.waiting == 2)
    second.kill()
    output(second, -signal.SIGKILL)


def test_an_open_waits_for_an_earlier_close(tree, mount):
    child = block(tree, mount, "close", "echo last > file; cat hello")
    time.sleep(0.3)
    assert tree.root.children["hello"].opens == []
    tree.release(tree.file, "close")
    assert output(child) == "hello, world\n"


def test_nothing_waits_for_a_file_that_stays_open_or_was_only_read(tree, mount):
    child = block(tree, mount, "close", "exec 3> ctl; cat file >&3; cat hello")
    assert child.wait(5) == 0  # an open would wait twice as long
    eventually(lambda: tree.file.waiting)
    tree.release(tree.file, "close")


@pytest.mark.parametrize("action", ["open", "read"])
def test_blocked_calls_cost_nothing(tree, mount, action):
    tree.file.hold(action)
    script = "for i in $(seq 200); do { read line; echo $line; } < file & done; wait"
    child = mount.spawn(script, "dash")
    eventually(lambda: tree.file.waiting == 200)
    assert mount.sh("ls a") == "b\n"

    def sleeps_undisturbed():
        before = wakeups(mount.process.pid)
        time.sleep(0.2)
        return wakeups(mount.process.pid) == before

    eventually(sleeps_undisturbed)
    tree.release(tree.file, action)
    assert output(child) == "content\n" * 200
    eventually(lambda: int(status_of(mount.process.pid, "Threads")) < 10)


def test_at_the_limit_only_calls_that_block_are_refused(tree, tmp_path, monkeypatch):
    lower = "import uemfs.mount.handler as it; it.MAX_BLOCKED_CALLS = 2"
    (tmp_path / "sitecustomize.py").write_text(lower)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    others = {action: Memory(b"x") for action in ("open", "read", "write")}
    for action, file in others.items():
        tree.root.children[action] = file
        file.hold(action)
    with Mount(tmp_path / "mnt", tree.path) as mount:
        tree.file.hold("read")
        readers = []
        for count in (1, 2):
            eventually(lambda count=count: tree.file.waiting == count - 1)
            readers.append(mount.spawn("cat file"))
        eventually(lambda: tree.file.waiting == 2)
        late = [mount.spawn(it) for it in ("cat open", "cat read", "echo x > write")]
        assert mount.sh("cat hello; echo x > ctl; ls a") == "hello, world\nb\n"
        assert all(os.strerror(errno.EDQUOT) in output(child, 1) for child in late)
        eventually(lambda: all(file.cancelled == [action] for action, file in others.items()))
        tree.release(tree.file, "read")
        assert [output(child) for child in readers] == ["content\n"] * 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_signal_unmounts_it_even_when_in_use(tree, mount, number):
    assert mounts_on(mount.path) == ["fuse.uemfs"]
    standing = mount.spawn("cd a; echo here; read line")
    assert standing.stdout.readline() == "here\n"
    reader = block(tree, mount, "read")
    mount.process.send_signal(number)
    assert mount.process.wait(TIMEOUT_S) == 0
    assert "not connected" in output(reader, 1)
    assert mounts_on(mount.path) == []


def test_it_ends_when_unmounted(mount):
    subprocess.run(["fusermount3", "-u", mount.path], check=True)
    assert mount.process.wait(TIMEOUT_S) == 0


def test_it_takes_the_place_of_a_killed_mount(mount):
    standing = mount.spawn("echo here; read line")
    assert standing.stdout.readline() == "here\n"
    mount.process.kill()
    mount.process.wait()
    mount.start()
    assert mounts_on(mount.path) == ["fuse.uemfs"]
    assert mount.sh("cat hello") == "hello, world\n"


def test_it_leaves_its_successor_mounted(tree, mount):
    standing = mount.spawn("echo here; read line")
    assert standing.stdout.readline() == "here\n"
    subprocess.run(["fusermount3", "-uz", mount.path], check=True)
    with Mount(mount.path, tree.path) as successor:
        mount.process.terminate()
        assert mount.process.wait(TIMEOUT_S) == 0
        assert successor.sh("cat hello") == "hello, world\n"


def refusal(directory, address, *wrapper, **variables):
    command = [*wrapper, UEM, "mount", directory, "--addr", address]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_each_refusal_is_one_line(tree, mount, tmp_path):
    empty = tmp_path / "empty"
    empty.mkdir()
    assert "make it first" in refusal(tmp_path / "missing", tree.path)
    assert "not a directory" in refusal(tree.path, tree.path)
    assert "already" in refusal(mount.path, tree.path)
    assert "hide the socket" in refusal(empty, empty / "socket")
    assert "no server answers" in refusal(empty, tmp_path / "nobody")
    assert "libfuse 3" in refusal(empty, tree.path, FUSE_LIBRARY_PATH="libm.so.6")
    assert mounts_on(empty) == []


def test_a_missing_device_is_named(tmp_path):
    script = 'mount -t tmpfs none /dev && : > /dev/null && exec "$@"'
    hide = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    need(subprocess.run([*hide, "true"]).returncode == 0, "permission to make namespaces")
    assert "/dev/fuse" in refusal(tmp_path, tmp_path / "socket", *hide)


def test_a_user_whom_the_server_refuses_is_refused(tree, open_place):
    async def attach(request):
        if request.uname:
            raise OSError(errno.EACCES, f"you may not act for {request.uname}")
        return tree

    tree.attach = attach
    with Mount(open_place, tree.path, "--allow-other") as mount:
        assert mount.sh("cat hello") == "hello, world\n"
        printed = mount.sh("! cat hello; ! stat a; ! ls", user="nobody", cwd="/")
        assert printed.count("Permission denied") == 3


def test_others_are_kept_out_by_default(tree, open_place):
    with Mount(open_place, tree.path) as mount:
        assert "Permission denied" in mount.sh('! cat "$ROOT/hello"', user="nobody", cwd="/")
        assert len(tree.attaches) == 1
