"""Real jobs on real daemons, through a real mount."""

import os
import pwd
import signal

import pytest

from harness.waiting import eventually
from tests.mount.mounting import Mount, output

FULL = "cloud/name=a/cpus=all"


@pytest.fixture(params=["bash", "dash"])
def sh(request, mount):
    return lambda script, **options: mount.sh(script, request.param, **options)


def is_idle(mount):
    return "cpus_free=2\n" in (mount / "nodes/a/info").read_text()


def test_a_whole_session(sh):
    printed = sh("""
        cd cloud/num=2
        id=$(cat clone)
        echo 'sh echo $UEM_RANK of $UEM_SIZE; exit 3' > $id/ctl
        sort $id/stdout; cat $id/wait; grep ^state= $id/info
    """)
    assert printed == "0 of 2\n1 of 2\n3\nstate=failed\n"


def test_cat_and_cp_give_exact_bytes(sh, mount):
    """No `info` is as short as 3 bytes, so an exit status stands in for one."""
    expected = "".join(f"k{number}={'v' * 1000}\n" for number in range(50))
    printed = sh("""
        id=$(cat clone)
        value=$(head -c 1000 /dev/zero | tr '\\0' v)
        for n in $(seq 0 49); do echo tag k$n=$value; done > $id/ctl
        echo "sh exit 42 # $(head -c 50000 /dev/zero | tr '\\0' x)" > $id/ctl
        for name in wait info; do
            cp $id/$name "$OUTSIDE/copied"; cat $id/$name > "$OUTSIDE/$name"
            cmp "$OUTSIDE/copied" "$OUTSIDE/$name"; rm -f "$OUTSIDE/copied"
        done
        echo $id
    """)
    info = (mount.path.parent / "info").read_bytes()
    assert (mount.path.parent / "wait").read_bytes() == b"42\n"
    assert len(info) > 100_000
    assert set(expected.encode().splitlines()) < set(info.splitlines())
    assert info == mount.read_directly(f"proc/{printed.strip()}/info")


def test_binary_data_goes_in_and_comes_out(mount):
    mount.sh("""
        head -c 30000000 /dev/urandom > "$OUTSIDE/data"
        exec 3<>clone; id=$(cat <&3); echo exec cat >&3
        cp "$OUTSIDE/data" $id/stdin
        cmp "$OUTSIDE/data" $id/stdout; cmp "$OUTSIDE/data" $id/log/stdout
        rm "$OUTSIDE/data"
    """)


def test_line_by_line_readers(sh):
    printed = sh("""
        id=$(cat clone); echo exec seq 5000 > $id/ctl
        { read a; head -n 2; read b; echo $a $b; } < $id/stdout
        cat $id/wait; tail -n 1 $id/log/stdout; wc -c < $id/log/stdout
    """)
    assert printed == "2\n3\n1 4\n0\n5000\n23893\n"


def test_tail_follows_a_log(mount):
    job = mount.sh("id=$(cat clone); echo exec cat > $id/ctl; echo $id").strip()
    tail = mount.spawn(f"exec tail -s 0.05 -f {job}/log/stdout")
    for word in ("one", "two"):
        mount.sh(f"echo {word} >> {job}/stdin")
        assert tail.stdout.readline() == f"{word}\n"
    tail.kill()
    assert mount.sh(f"echo eof > {job}/ctl; cat {job}/wait") == "0\n"


def test_looking_around_ends_and_allocates_nothing(mount):
    mount.sh("id=$(cat clone); echo exec true > $id/ctl; cat $id/wait")
    jobs = set(os.listdir(mount / "proc"))
    mount.sh("ls -lR . > /dev/null; find . > /dev/null")
    assert mount.sh("grep -rl os=mos nodes") == "nodes/a/info\n"
    assert set(os.listdir(mount / "proc")) == jobs


def test_python_holds_a_job(mount):
    with open(mount / "clone", "r+") as clone:
        job = mount / clone.readline().strip()
        print("exec echo hello", file=clone, flush=True)
        assert (job / "stdout").read_text() == "hello\n"
    assert not job.exists()


def test_a_refusal_has_its_errno_and_its_sentence(sh):
    printed = sh("exec 3<>clone; ! /bin/echo exce true >&3; tail -n 1 errors")
    assert "Invalid argument" in printed
    assert "exce" in printed


def test_closes_are_finished_in_order(sh):
    sh(f"""
        for round in $(seq 10); do
            id=$(cat clone); printf 'exec cat' > $id/ctl
            echo hi > $id/stdin
            if {{ echo more > $id/stdin; }} 2> /dev/null; then exit 1; fi
            test "$(cat $id/stdout $id/wait)" = "hi\n0"
        done
        for round in $(seq 30); do
            exec 3<>{FULL}/clone; exec 3>&-
            exec 3<>{FULL}/clone; read id <&3; exec 3>&-
            if test -d $id; then exit 2; fi
        done
    """)


def test_a_held_job_lasts_until_the_last_copy_closes(sh, mount):
    sh(f"""
        exec 3<>{FULL}/clone; echo exec sleep 100 >&3; id=$(cat <&3)
        exec 4<&3 3<&-; grep -q state=running $id/info
        exec 4<&-
        exec 3<>{FULL}/clone; test ! -d $id
    """)
    assert is_idle(mount)


def test_a_held_job_dies_with_the_mount(mount, tmp_path):
    with Mount(tmp_path / "second", mount.address) as second:
        holder = second.spawn(f"exec 3<>{FULL}/clone; echo exec sleep 100 >&3; echo held; read x")
        assert holder.stdout.readline() == "held\n"
        assert not is_idle(mount)
        second.process.kill()
        eventually(lambda: is_idle(mount))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_an_interrupted_wait_leaves_nothing_reserved(mount, number):
    with open(mount / FULL / "clone", "r+"):
        waiter = mount.spawn("exec cat wait/name=a/clone")
        eventually(lambda: "wait/name=a/clone" in (mount / "blocked").read_text())
        waiter.send_signal(number)
        output(waiter, -number)
    mount.sh(f"exec 3<>{FULL}/clone")


def test_a_stopped_waiter_keeps_its_place(mount):
    with open(mount / FULL / "clone", "r+"):
        waiters = []
        for count in (1, 2):
            waiters.append(mount.spawn("exec 3<>wait/name=a/cpus=all/clone; echo mine; read x; :"))
            eventually(
                lambda count=count: (mount / "blocked").read_text().count("all/clone") == count
            )
        waiters[0].send_signal(signal.SIGSTOP)
        mount.sh("sleep 0.2")
    waiters[0].send_signal(signal.SIGCONT)
    assert [output(waiter) for waiter in waiters] == ["mine\n", "mine\n"]


REPORT = """'sh echo "$PWD" $(umask) ${EARLY-} ${LATE-}'"""


def test_a_job_takes_after_the_reader_of_its_id(sh, mount):
    printed = sh(f"""
        exec 3<>clone
        cd "$OUTSIDE"; umask 027; export LATE="$(printf 'caf\\351=')"
        for id in $(cat "$ROOT/clone") $(cat <&3); do
            echo {REPORT} > "$ROOT/$id/ctl"; cat "$ROOT/$id/stdout"
        done
    """)
    assert printed == f"{mount.path.parent} 0027 caf\udce9=\n" * 2


def test_or_else_after_the_opener(sh, mount):
    printed = sh(f"""
        cd "$OUTSIDE"; umask 027
        EARLY=early sh -c '
            exec 3<>"$ROOT/clone"; cd /; umask 0
            LATE=late /bin/echo "$1" >&3; cat "$ROOT/$(cat <&3)/stdout"' sh {REPORT}
    """)
    assert printed == f"{mount.path.parent} 0027 early\n"


def test_a_write_only_clone_runs_its_command(sh, mount):
    sh('cd "$OUTSIDE"; rm -f made; echo exec touch made > "$ROOT/clone"')
    eventually((mount.path.parent / "made").exists)


def test_a_thread_may_read_the_id(mount):
    program = """
import concurrent.futures, os, pathlib
clone = pathlib.Path(os.environ["ROOT"], "clone")
print(concurrent.futures.ThreadPoolExecutor().submit(clone.read_text).result())"""
    printed = mount.sh(f"""
        id=$(cd /; EARLY=early "$PYTHON" -c '{program}')
        echo 'sh echo $PWD $EARLY' > $id/ctl; cat $id/stdout
    """)
    assert printed == "/ early\n"


def test_a_directory_inside_the_mount_becomes_the_home(sh):
    printed = sh("cd cloud/os=mos; id=$(cat clone); echo exec pwd > $id/ctl; cat $id/stdout")
    assert printed == pwd.getpwuid(os.geteuid()).pw_dir + "\n"


def test_a_deleted_directory_fails_the_job_unless_another_is_named(mount):
    printed = mount.sh("""
        mkdir "$OUTSIDE/gone"; cd "$OUTSIDE/gone"; rmdir "$OUTSIDE/gone"
        first=$(cat "$ROOT/clone"); second=$(cat "$ROOT/clone"); cd "$ROOT" 2> /dev/null
        ! echo exec true 2> /dev/null > $first/ctl
        printf 'dir /\\nexec true\\n' > $second/ctl
        cat $first/wait $second/wait
    """)
    assert printed == "126\n0\n"
