"""Spot jobs use what is idle, and give way."""

import json

import pytest

from harness.cluster import UEM
from harness.gates import Gated
from harness.waiting import eventually


def events(cluster, job):
    return [json.loads(line) for line in cluster.read(f"proc/{job}/events").splitlines()]


@pytest.mark.parametrize("directory", ["cloud", "wait", "queue"])
def test_a_regular_job_clears_one_node_and_the_spot_jobs_there_run_again(cluster, directory):
    cleared = [Gated(cluster, "spot/name=a/cpus=2").running() for _ in range(2)]
    spared = Gated(cluster, "spot/name=b/cpus=4").running()
    regular = cluster.start("exec sleep 600", on="name=a/cpus=3", directory=directory)
    cluster.await_info(f"proc/{regular}", state="running")
    for job in cleared:
        assert job.waiting()["attempt"] == "2"
    cluster.write(f"proc/{regular}/ctl", "kill\n")
    for job in cleared:
        job.running(attempt=2).end()
        (retried,) = (it for it in events(cluster, job.id) if it["event"] == "retried")
        assert retried["reason"] == f"preempted on a by {regular}"
    assert spared.info["attempt"] == "1"


def test_idle_room_is_used_before_any_is_taken_from_a_spot_job(cluster):
    spots = [Gated(cluster, f"spot/name={name}/cpus=3").running() for name in "abc"]
    assert Gated(cluster, "cpus=2").running().info["nodes"] == "d"
    Gated(cluster, "name=a").running()
    assert [(job.info["state"], job.info["attempt"]) for job in spots] == [("running", "1")] * 3


def test_a_group_that_ignores_term_goes_whole_and_keeps_its_retries(cluster):
    tries = cluster.scratch / "tries"
    script = f"sh trap '' TERM; echo >> {tries}; [ $(wc -l < {tries}) -gt 2 ] || sleep 600; exit 3"
    spot = cluster.start("retry 1", script, on="spot/lwkcpus=12/cpus=all/num=2")
    eventually(tries.read_text, lambda text: len(text) == 2)
    assert cluster.wait(cluster.start("exec true", on="name=a", directory="cloud")) == 0
    cluster.uem("run", "--on", "name=b", "true")
    assert cluster.wait(spot) == 3
    assert cluster.info(f"proc/{spot}")["attempt"] == "3"


def test_a_spot_job_reads_its_input_again(cluster):
    script = "sh cat; [ -e {0} ] || {{ touch {0}; sleep 600; }}".format(cluster.scratch / "ran")
    spot = cluster.start(script, on="spot/name=a/cpus=4")
    cluster.write(f"proc/{spot}/stdin", "hello\n")
    eventually((cluster.scratch / "ran").exists)
    cluster.uem("run", "--on", "name=a", "true")
    assert cluster.read(f"proc/{spot}/stdout") == "hello\nhello\n"
    assert cluster.wait(spot) == 0


def test_a_spot_allocation_ends_with_the_jobs_inside_it(cluster):
    outer = cluster.start(on="spot/name=a/cpus=4")
    inner = cluster.start("sh trap '' TERM; sleep 600", on=f"in={outer}")
    cluster.await_info(f"proc/{inner}", state="running")
    cluster.uem("run", "--now", "--on", "name=a", "true")
    for job in outer, inner:
        assert "preempted on a" in cluster.await_info(f"proc/{job}", state="killed")["reason"]


def test_spot_jobs_use_held_room_and_never_preempt_one_another(cluster):
    first = Gated(cluster, "name=a/cpus=2").running()
    wide = Gated(cluster, "name=a/cpus=4")
    assert "held for it" in wide.waiting()["reason"]
    spot = Gated(cluster, "spot/name=a/cpus=2").running()
    with pytest.raises(FileNotFoundError):
        cluster.start(on="spot/name=a", directory="cloud")
    first.end()
    wide.running()
    spot.waiting()
    cluster.write(f"proc/{spot.id}/ctl", "kill\n")
    assert "preempted" not in cluster.await_info(f"proc/{spot.id}", state="killed")["reason"]


def test_uem_run_follows_a_spot_job_through_its_preemption(cluster):
    ran = cluster.scratch / "ran-once"
    script = f"cat; [ -e {ran} ] || {{ touch {ran}; sleep 600; }}"
    client = cluster.spawn(UEM, "run", "--on", "spot/name=a/cpus=4", "sh", "-c", script)
    client.stdin.write("hello\n")
    client.stdin.close()
    assert client.stdout.readline() == "hello\n"
    eventually(ran.exists)
    cluster.uem("run", "--on", "name=a", "true")
    assert (client.stdout.read(), client.wait()) == ("hello\n", 0)
