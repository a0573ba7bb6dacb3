"""Task lists through restarts, lost nodes and preemption."""

import errno
import os
from contextlib import closing

import pytest

from harness.cluster import SharedCluster
from harness.waiting import eventually
from tests.tasks.lists import BOTH, begin, gate, results, statuses
from uemfs.client.background import in_background
from uemfs.client.session import Session


@pytest.fixture(scope="module")
def cluster():
    settings = {"spool_quota": "1M", "kill_grace": "1s"}
    with SharedCluster("name=a cpus=2", "name=b cpus=2", settings=settings, mount=False) as cluster:
        yield cluster


def noted(directory):
    return f"echo $UEM_TASK >> {directory}/starts"


def starts(directory):
    path = directory / "starts"
    return sorted(map(int, path.read_text().split())) if path.exists() else []


def test_each_task_runs_once_through_restarts_of_the_home_and_a_node(cluster, tmp_path):
    gates = [f"{noted(tmp_path)}; {gate(tmp_path / name)}" for name in ("root", "a")]
    commands = [it for held in gates for it in [held] * 4 + [f"{noted(tmp_path)}; echo x"] * 96]
    job = begin(cluster, commands, on=BOTH)
    for name, begun in (("root", 4), ("a", 104)):
        eventually(lambda: len(starts(tmp_path)), lambda count, begun=begun: count >= begun)
        cluster.kill(name)
        (tmp_path / name).touch()
        cluster.restart(name)
    assert cluster.wait(job) == 0
    assert starts(tmp_path) == list(range(200))
    cluster.restart("root")
    cluster.await_idle()
    assert statuses(cluster, job) == [0] * 200
    assert cluster.read(f"proc/{job}/stdout") == "x\n" * 192
    assert cluster.info(f"proc/{job}")["tasks_done"] == "200"


def test_a_list_goes_on_in_the_middle_of_a_line_after_a_restart(cluster):
    def text():
        yield b"echo one\necho t"
        cluster.restart("root")
        yield b"wo\n"

    with cluster.connect() as api, api.allocate() as job:
        job.run_tasks(text())
        assert (job.wait(), job.stdout()) == (0, b"one\ntwo\n")


def test_a_list_that_lost_a_write_does_not_pass_for_done(cluster):
    job = cluster.start(on="name=b", home="a")
    with (
        closing(Session(cluster.socket())) as session,
        session.open(f"proc/{job}/tasks", os.O_WRONLY) as file,
    ):
        file.write_all(b"true\n")
        cluster.kill("a")
        with pytest.raises(OSError) as refusal:
            file.write_all(b"true\n")
        cluster.restart("a")
        cluster.await_info(f"proc/{job}", tasks_done=1)
    assert (refusal.value.errno, cluster.wait(job)) == (errno.EHOSTDOWN, 1)
    assert "cut short" in cluster.info(f"proc/{job}")["reason"]


@pytest.mark.parametrize("retry", [0, 1])
def test_the_others_go_on_when_a_node_is_lost(cluster, tmp_path, retry):
    command = f"{noted(tmp_path)}; {gate(tmp_path / 'go-$UEM_NODE')}"
    job = begin(cluster, [command] * 20, f"retry {retry}", on=BOTH)
    eventually(lambda: len(starts(tmp_path)), lambda count: count == 4)
    cluster.kill("b")
    try:
        (tmp_path / "go-a").touch()
        cluster.await_info("nodes/b", state="down")
        cluster.write("ctl", "forget b\n")  # as if `lost_after` had passed
        status, rows = cluster.wait(job), results(cluster, job).values()
    finally:
        cluster.restart("b")
        cluster.await_info("nodes/b", state="up")
    lost = [row for row in rows if row.status]
    assert len(rows) == 20
    assert all((row.status, row.node) in ((0, "a"), (255, "b")) for row in rows)
    assert (status, len(lost)) in ([(0, 0)] if retry else [(1, 2), (1, 3), (1, 4)])
    assert len(cluster.read(f"proc/{job}/failed").splitlines()) == len(lost)


def test_a_task_that_kills_its_loop_is_lost_and_the_job_ends(cluster):
    job = begin(cluster, ["true", "kill -9 $PPID", *["true"] * 50], on="")
    assert cluster.wait(job) != 0
    assert results(cluster, job)[1].status == 255


def test_preempted_tasks_run_again_without_retry(cluster, tmp_path):
    command = f"echo $UEM_TASK; {noted(tmp_path)}; {gate(tmp_path / 'go')}"
    job = begin(cluster, [command] * 10, on=f"spot/{BOTH}")
    eventually(lambda: len(starts(tmp_path)), lambda count: count == 4)
    interrupted = starts(tmp_path)
    assert cluster.wait(cluster.start(f"exec touch {tmp_path}/go", on=BOTH)) == 0
    assert (cluster.wait(job), statuses(cluster, job)) == (0, [0] * 10)
    assert starts(tmp_path) == sorted([*interrupted, *range(10)])
    assert sorted(map(int, cluster.read(f"proc/{job}/stdout").split())) == list(range(10))


def test_a_list_fails_at_the_quota_unless_its_output_is_dropped_once_read(cluster):
    commands = ["head -c 400000 /dev/zero"] * 10
    job = begin(cluster, commands)
    assert cluster.wait(job) and "spool_quota" in cluster.info(f"proc/{job}")["reason"]
    mapped = cluster.uem("map", "-j2", input="\n".join(commands))
    assert mapped.stdout == "\0" * 4000000


def test_reported_output_just_past_the_quota_is_whole(cluster):
    half = (1 << 19) + 500
    job = begin(cluster, [f"head -c {half} /dev/zero"] * 2 + ["sleep 60"], "procs 1", on="name=a")
    eventually(lambda: cluster.read(f"proc/{job}/log/results").count("\n") == 2)
    with cluster.connect() as api:
        output = in_background(api.job(job).stdout)
        cluster.await_blocked(f"{job}/stdout")
        api.job(job).kill()
        assert output.result() == bytes(2 * half)


def test_a_task_that_ignores_term_or_floods_its_output_is_killed(cluster):
    job = begin(cluster, ["trap '' TERM; sleep 60", "yes"], "tasktime 2s", "stdout /dev/null")
    assert statuses(cluster, job) == [124, 137]
    assert "quota" in cluster.read(f"proc/{job}/task/1/stderr")
