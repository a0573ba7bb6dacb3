"""`requeue`, of commands and of task lists."""

import json

import pytest

from harness.gates import Gated
from harness.waiting import eventually
from tests.tasks.lists import begin, gate
from uemfs.jobs.streams.input import KEPT_BYTES


def tell(cluster, job, line):
    cluster.write(f"proc/{job}/ctl", f"{line}\n")


def lines_of(cluster, name, job):
    lines = map(json.loads, cluster.read(name).splitlines())
    return [it for it in lines if it.get("id") == job]


def test_an_ended_job_runs_again_with_its_input_and_counts_as_another_run(cluster):
    mended = cluster.scratch / "mended"
    job = cluster.start(f"sh cat; test -e {mended}", on="mem=64M")
    cluster.write(f"proc/{job}/stdin", "input\n")
    assert cluster.wait(job) == 1
    follower = cluster.start("exec true", on=f"after={job}", directory="queue")
    cluster.await_info(f"proc/{follower}", state="killed")
    mended.touch()
    tell(cluster, job, "requeue mem=+64M")
    tell(cluster, follower, "requeue")
    assert cluster.wait(follower) == cluster.wait(job) == 0
    assert cluster.read(f"proc/{job}/stdout") == "input\ninput\n"
    assert cluster.info(f"proc/{job}").items() >= {"attempt": "2", "mem": str(128 << 20)}.items()
    first, second = eventually(lambda: lines_of(cluster, "history", job), lambda it: len(it) == 2)
    assert (first["state"], second["state"]) == ("failed", "done")
    assert second["submitted"] >= first["ended"]
    traced = eventually(lambda: lines_of(cluster, "trace", job), lambda it: len(it) == 2)
    assert [len(it["tickets"]) for it in traced] == [1, 1]
    assert [it["events"][0]["event"] for it in traced] == ["submitted", "requeued"]


def test_a_running_job_starts_afresh_and_those_after_it_wait_on(cluster):
    marks = cluster.scratch / "marks"
    job = cluster.start(f"sh echo run; echo >> {marks}; {gate(f'{marks}.go')}", on="name=a")
    follower = Gated(cluster, f"after={job}")
    eventually(marks.exists)
    tell(cluster, job, "requeue name=b")
    cluster.await_info(f"proc/{job}", state="running", attempt=2, nodes="b")
    assert follower.info["state"] == "queued"
    (cluster.scratch / "marks.go").touch()
    assert cluster.read(f"proc/{job}/stdout") == "run\nrun\n"
    follower.end()
    assert len(lines_of(cluster, "history", job)) == 1


def test_what_cannot_be_repeated_is_refused(cluster):
    flooded = cluster.start("exec wc -c")
    cluster.write(f"proc/{flooded}/stdin", "x" * KEPT_BYTES)
    cluster.wait(flooded)
    plain = cluster.start("exec true")
    for job, line, fault in (
        (flooded, "requeue", "its input was not kept"),
        (cluster.start(), "requeue", "it has no command"),
        (cluster.start("transient", "exec sleep 600"), "requeue", "is not kept"),
        (plain, "requeue failed", "is for a task list"),
        (plain, "requeue faild", "neither `failed` nor K=V"),
        (plain, "requeue cpus=64", "cpus=64 is short"),
    ):
        with pytest.raises(OSError, match=fault):
            tell(cluster, job, line)
        assert cluster.info(f"proc/{job}")["attempt"] == "1"


def test_a_list_runs_its_failures_again_under_their_indexes_and_then_all(cluster):
    marks, mended = cluster.scratch / "tasks", cluster.scratch / "tasks.mended"
    line = f"echo $UEM_TASK | tee -a {marks}; [ $((UEM_TASK % 20)) != 7 -o -e {mended}$UEM_TASK ]"
    job = begin(cluster, [line] * 60)

    def ran():
        cluster.wait(job)
        tasks = sorted(map(int, marks.read_text().split()))
        marks.write_text("")
        info = cluster.info(f"proc/{job}")
        assert cluster.read(f"proc/{job}/failed").count("\n") == int(info["tasks_failed"])
        return tasks, info["state"], info["tasks_done"], info["tasks_failed"]

    assert ran() == (list(range(60)), "failed", "57", "3")
    for task in 7, 47:
        (cluster.scratch / f"tasks.mended{task}").touch()
    tell(cluster, job, "requeue failed")
    assert ran() == ([7, 27, 47], "failed", "59", "1")
    assert cluster.info(f"proc/{job}/task/47")["state"] == "done"
    assert cluster.read(f"proc/{job}/task/47/stdout") == "47\n"
    (cluster.scratch / "tasks.mended27").touch()
    tell(cluster, job, "requeue")
    assert ran() == (list(range(60)), "done", "60", "0")
    tell(cluster, job, "requeue failed")
    assert ran() == ([], "done", "60", "0")


def test_a_running_list_repeats_its_failures_and_leaves_the_rest_alone(cluster):
    mended = cluster.scratch / "list.mended"
    job = begin(cluster, [f"test -e {mended}", gate(f"{mended}.go")])
    cluster.await_info(f"proc/{job}", tasks_failed=1)
    mended.touch()
    tell(cluster, job, "requeue failed")
    cluster.await_info(f"proc/{job}", tasks_failed=0, tasks_done=1, attempt=1)
    (cluster.scratch / "list.mended.go").touch()
    assert cluster.wait(job) == 0
