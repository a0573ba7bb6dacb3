"""`uem map` through lost nodes, quotas and full disks."""

import subprocess

import pytest

from harness.cluster import UEM, SharedCluster, finish
from harness.needs import need, need_root
from harness.waiting import eventually
from tests.recovery.test_full_disk import CrampedCluster
from tests.tasks.lists import BOTH, gate


def running(api):
    return api.jobs("state=running")


@pytest.fixture(scope="module")
def cluster():
    settings = {"spool_quota": "8M", "kill_grace": "0.2s"}
    with SharedCluster("name=a cpus=2", "name=b cpus=2", settings=settings, mount=False) as cluster:
        yield cluster


@pytest.fixture
def small_disk(tmp_path):
    need_root()
    (disk := tmp_path / "disk").mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256K", "tmpfs", disk])
    need(mount.returncode == 0, "permission to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("retry", [0, 1])
def test_output_that_is_lost_before_it_is_read_is_made_again(cluster, tmp_path, retry):
    """The node b runs all tasks but the two that keep a's slots."""
    line = f"test $UEM_NODE = b || {gate('go')}; printf '%s %0200000d\\n' $UEM_TASK 0 # {{}}"
    arguments = "map", f"--retry={retry}", "--on", BOTH, line
    with (tmp_path / "inputs").open("w+") as inputs:
        print(*range(40), sep="\n", file=inputs)
        inputs.seek(0)
        child = cluster.spawn(UEM, *arguments, stdin=inputs, cwd=tmp_path)
    with cluster.connect() as api:
        eventually(lambda: any(int(it.get("tasks_done", 0)) >= 38 for it in running(api)))
    cluster.kill("b")
    try:
        cluster.await_info("nodes/b", state="down")
        cluster.write("ctl", "forget b\n")  # as if `lost_after` had passed
        (tmp_path / "go").touch()
        done = finish(child, 1 - retry)
    finally:
        cluster.restart("b")
        cluster.await_info("nodes/b", state="up")
    rows = [line.split() for line in done.stdout.splitlines()]
    assert all(len(zeros) == 200000 for _, zeros in rows)
    if retry:
        assert sorted(int(number) for number, _ in rows) == list(range(40))
    else:
        assert f"{40 - len(rows)} of 40 tasks failed" in done.stderr
        assert "the output was lost with the node b" in done.stderr


def test_failed_runs_do_not_fill_the_quota(cluster, tmp_path):
    line = "echo >> tries; test $(wc -l < tries) = 6 && echo {} || { head -c 3M /dev/zero; false; }"
    done = cluster.uem("map", "-j1", "--retry=5", line, input="at last\n", cwd=tmp_path)
    assert done.stdout == "at last\n"


def test_what_a_task_left_running_is_named(cluster):
    done = cluster.uem("map", "-j1", input="sleep 60 &\n")
    assert "uem map: task 0 on " in done.stderr
    assert "sleep" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("uem map {task} > disk/out", "standard output"),
        ("uem map -o disk/out {task}", "disk/out"),
        ("uem map --resume disk/journal -o out {task}", "disk/journal"),
        ("TMPDIR=disk uem map -o out {task}", "set TMPDIR"),
    ],
)
def test_a_full_disk_is_named(cluster, tmp_path, small_disk, line, name):
    script = "seq 4 | " + line.format(task="-j1 'head -c 100000 /dev/zero # {}'")
    child = cluster.spawn("sh", "-c", script, cwd=tmp_path, env={"TMPDIR": str(tmp_path)})
    said = finish(child, 1).stderr
    assert name in said
    assert f"No space left on device (the disk mounted at {small_disk})" in said
    if "-o out" in line:
        assert (tmp_path / "out").stat().st_size == 200000
    elif "-o" in line:
        (kept,) = tmp_path.glob("uem-map-*")
        assert (str(kept) in said, kept.stat().st_size) == (True, 400000)


def test_the_other_nodes_take_over_from_one_whose_disk_is_full(tmp_path):
    need_root()
    line = f"touch on.$UEM_NODE; {gate('go')}; head -c 100K /dev/zero # {{}}"
    with CrampedCluster("name=a cpus=2", "name=b cpus=2", mount=False) as cluster:
        arguments = "map", "--retry=2", "--on", BOTH, line, ":::", *map(str, range(12))
        child = cluster.spawn(UEM, *arguments, cwd=tmp_path)
        eventually((tmp_path / "on.a").exists)
        filler = cluster.fill("a")
        (tmp_path / "go").touch()
        done = finish(child)
        filler.unlink()
    assert len(done.stdout) == 12 * 102400
    assert "on a: cannot keep the job's output: the node's disk is full" in done.stderr
