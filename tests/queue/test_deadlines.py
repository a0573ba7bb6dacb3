"""`deadline=` at one site. tests/daemon/test_joining.py has two."""

import json
import re
import time
from datetime import datetime

import pytest

from harness.cluster import SharedCluster
from harness.waiting import eventually

HOUR = 3600


@pytest.fixture(scope="module")
def cluster():
    with SharedCluster("name=a cpus=1", "name=b cpus=1", mount=False) as cluster:
        yield cluster


def queue(cluster, terms, command="exec sleep 600"):
    return cluster.start(command, on=terms, directory="queue")


def refusal(cluster, terms, *options):
    done = cluster.uem("submit", "--on", terms, *options, "--", "true", status=None)
    assert done.returncode
    return done.stderr


def earliest_in(text):
    soonest = re.search(r"earliest possible is (\S+),", text)[1]
    return datetime.fromisoformat(soonest).timestamp()


def events_of(cluster, job):
    cluster.wait(job)
    return [json.loads(line) for line in cluster.read(f"proc/{job}/events").splitlines()]


def is_held(cluster, node, job):
    try:
        cluster.start("exec true", on=f"name={node}", directory="cloud", via=node)
    except FileNotFoundError as error:
        return f"held for {job}" in str(error)
    return False


@pytest.mark.parametrize("discipline", ["fcfs", "weighted", "easy"])
def test_it_goes_behind_those_that_wait_and_later_jobs_leave_its_room(cluster, discipline):
    cluster.write("policy/ctl", f"discipline {discipline}\n")
    running = queue(cluster, "name=a/time=1h")
    began = float(cluster.await_info(f"proc/{running}", state="running")["started"])
    waiting = [queue(cluster, "name=a/time=1h") for _ in range(2)]
    for job in waiting:
        eventually(lambda job=job: cluster.info(f"proc/{job}").get("estimated_start"))
    with pytest.raises(OSError, match="earliest possible") as refused:
        queue(cluster, "num=2/time=1h/deadline=+3h")
    assert earliest_in(str(refused.value)) == pytest.approx(began + 4 * HOUR, abs=60)

    job = queue(cluster, "num=2/time=1h/deadline=+5h", "exec true")
    info = cluster.info(f"proc/{job}")
    assert float(info["estimated_start"]) == pytest.approx(began + 3 * HOUR, abs=60)
    assert (info["booked_at"], info["late"]) == ("root", "")
    endless = queue(cluster, "name=b")
    assert is_held(cluster, "b", job)
    with pytest.raises(OSError, match="earliest possible"):
        cluster.write(f"proc/{job}/ctl", "set time=3h\n")

    for ahead in running, *waiting:
        cluster.await_info(f"proc/{ahead}", state="running")
        assert [cluster.info(f"proc/{it}")["state"] for it in (job, endless)] == ["queued"] * 2
        cluster.write(f"proc/{ahead}/ctl", "kill\n")
    assert cluster.wait(job) == 0
    cluster.await_info(f"proc/{endless}", state="running")


def test_a_reservation_starts_at_its_begin_and_one_that_is_given_up_frees_its_room(cluster):
    job = queue(cluster, "num=2/begin=+1h/deadline=+2h")
    assert "earliest possible" in refusal(cluster, "begin=+90m/time=10m/deadline=+110m")
    assert cluster.wait(queue(cluster, "time=30m", "exec true")) == 0
    long = queue(cluster, "time=90m", "exec true")
    assert is_held(cluster, "a", job)
    assert cluster.info(f"proc/{long}")["state"] == "queued"
    cluster.write(f"proc/{job}/ctl", "release\n")
    assert cluster.wait(long) == 0

    job = queue(cluster, "begin=+1s/time=1m/deadline=+1h", "exec true")
    assert cluster.wait(job) == 0
    info = cluster.info(f"proc/{job}")
    assert float(info["started"]) >= float(info["begin"])


def test_what_cannot_be_promised_is_refused_and_holds_nothing(cluster):
    for terms, words in {
        "deadline=+1h": "needs a time limit",
        "deadline=soon": "is not a time",
        "time=2h/deadline=+1h": "earliest possible",
        "time=1m/deadline=+1h/spot": "preempted",
        "time=1m/deadline=+1h/after=root.1": "waits for other jobs",
        "time=1m/begin=+40d/deadline=+41d": "31 days",
    }.items():
        with pytest.raises(OSError, match=words):
            queue(cluster, terms)
    assert "an array cannot" in refusal(cluster, "num=2/time=1h/deadline=+2h", "--array", "1-2")
    cluster.await_info(f"proc/{queue(cluster, 'num=2')}", state="running")
    with pytest.raises(OSError, match="no time limit"):
        queue(cluster, "time=1m/deadline=+1d")


def test_a_job_whose_progress_is_too_slow_is_flagged(cluster):
    job = queue(cluster, "time=10m/deadline=+20m")
    assert cluster.await_info(f"proc/{job}", state="running")["late"] == ""
    cluster.write(f"proc/{job}/ctl", "progress 1e-9\n")
    assert "by its progress" in eventually(lambda: cluster.info(f"proc/{job}")["late"])
    cluster.write(f"proc/{job}/ctl", "kill\n")
    (late,) = (it for it in events_of(cluster, job) if it["event"] == "late")
    assert "by its progress" in late["reason"]


def test_room_outlasts_the_top_registry_and_moves_off_a_drained_node(cluster):
    job = queue(cluster, "begin=+1h/deadline=+2h")
    assert is_held(cluster, "a", job)
    cluster.write("nodes/a/ctl", "drain\n")
    # Only by looking: a job that tried the node would be in the way of the new booking.
    eventually(lambda: cluster.read("cloud/name=b/why"), lambda why: f"held for {job}" in why)
    cluster.await_info(f"proc/{job}", booked_at="root")  # so the home has stored it too

    cluster.kill("root")
    eventually(lambda: cluster.info("policy", via="b")["queue_owner"] == "b")
    assert is_held(cluster, "b", job)
    cluster.restart("root")
    cluster.await_info("nodes/b", state="up")
    with pytest.raises(OSError, match="earliest possible") as refused:
        queue(cluster, "begin=+1h/time=1h/deadline=+2h")
    assert earliest_in(str(refused.value)) > time.time() + 2.5 * HOUR
    cluster.write(f"proc/{job}/ctl", "set begin= time=1m\n")
    cluster.await_info(f"proc/{job}", state="running", nodes="b", late="")
    cluster.write("nodes/a/ctl", "resume\n")
