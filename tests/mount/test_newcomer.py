"""README's cluster, through the mount that `uem up` makes: its session, mistakes, and Ctrl-C."""

import os
import signal

import pytest

from harness.cluster import finish
from harness.waiting import eventually

shells = pytest.mark.parametrize("shell", ["bash", "dash"])


@shells
def test_the_first_session(cluster, shell):
    script = """
        cd $UEM_ROOT/cloud/os=mos/lwkcpus=12/num=2
        id=$(cat clone)
        echo 'sh echo $UEM_RANK on $UEM_NODE' > $id/ctl
        cat $id/stdout $id/wait $id/info
    """
    first, second, status, *info = cluster.sh(script, shell).splitlines()
    assert (sorted([first, second]), status) == (["0 on a", "1 on b"], "0")
    assert {"kind=job", "state=done", "nodes=a,b", "exit=0"} <= set(info)


@shells
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("echo exce true >&3", "did you mean 'exec'"),
        ('echo "exec echo it\'s" >&3', "unbalanced quote"),
        ("echo uname -n >&3", "`exec PROGRAM"),
        ("echo exec no-such-program >&3", "no-such-program"),
        ("cd cloud/os=mos/lwkcpus=99", "lwkcpus=99"),
        ("cat cloud/os=mos/num=4/clone", "4 are needed"),
        ("cat cloud/name=d/clone", "cpus"),
        ("ls cloud/mem=4Q", "4Q"),
    ],
)
def test_a_mistake_fails_and_errors_names_the_cause(cluster, shell, mistake, cause):
    script = f"""
        exec 3<>cloud/name=d/cpus=all/clone
        if {{ {mistake}; }} 2> /dev/null; then exit 1; fi
        tail -n 1 errors
    """
    assert cause in cluster.sh(script, shell)
    cluster.await_idle()


@pytest.mark.parametrize(
    "path", ["events", "wait/name=d/clone", "JOB/stdout", "JOB/stderr", "JOB/wait", "JOB/events"]
)
def test_ctrl_c_ends_a_blocked_cat(cluster, path):
    job = cluster.start("exec cat", on="name=d/cpus=all")
    path = path.replace("JOB", f"proc/{job}")
    cat = cluster.spawn_sh(f"exec cat {path}")
    cluster.await_blocked(path)
    cat.send_signal(signal.SIGINT)
    finish(cat, -signal.SIGINT)
    eventually(lambda: cluster.read("blocked"), lambda blocked: path not in blocked)
    cluster.write(f"proc/{job}/ctl", "eof\n")
    cluster.await_idle()


def test_all_else_answers_while_500_readers_are_blocked(cluster):
    job = cluster.start("exec cat")
    readers = cluster.spawn_sh(f"for n in $(seq 500); do cat proc/{job}/stdout & done; wait")
    cluster.await_blocked(f"{job}/stdout", 500)
    assert sorted(os.listdir(cluster.root / "nodes")) == ["a", "b", "c", "d"]
    cluster.sh(f"ls -l . proc/{job}; uem run true; echo go > proc/{job}/stdin")
    assert finish(readers).stdout == "go\n" * 500
