"""Splices that are made after a job has its command, and so read stored output."""

import hashlib

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually

READER = "sh cat; echo the end"


def tell(cluster, job, *lines):
    cluster.write(f"proc/{job}/ctl", "".join(f"{line}\n" for line in lines))


def await_output(cluster, job, text):
    eventually(lambda: cluster.read(f"proc/{job}/log/stdout"), lambda seen: seen == text)


def test_three_running_jobs_become_a_pipeline_that_outlives_every_daemon_but_not_a_loss():
    with Cluster("name=a cpus=2", "name=b cpus=2", mount=False) as cluster:
        first = cluster.start("sh while read -r last; do seq $last; done", on="name=a")
        second = cluster.start("exec cat", on="name=b")
        third = cluster.start("exec sha256sum", on="name=a")
        cluster.write(f"proc/{first}/stdin", "3\n", append=True)
        cluster.write(f"proc/{second}/stdin", "before\n", append=True)
        await_output(cluster, first, "1\n2\n3\n")
        tell(cluster, second, f"splice {first} 1 0", "eof")  # which cuts nothing short
        tell(cluster, third, f"splice {second} 1 0")
        await_output(cluster, second, "before\n1\n2\n3\n")
        with pytest.raises(BrokenPipeError, match="is spliced"):
            cluster.write(f"proc/{second}/stdin", "after\n", append=True)
        for name in "b", "a", "root":
            cluster.write(f"proc/{first}/stdin", "500000\n", append=True)
            cluster.restart(name)
        eventually(lambda: {"a", "b"} <= set(cluster.ls("nodes")))
        tell(cluster, first, "eof")
        many = "".join(f"{it}\n" for it in range(1, 500001))
        digest = hashlib.sha256(f"before\n1\n2\n3\n{many * 3}".encode()).hexdigest()
        assert cluster.wait(third) == 0
        assert cluster.read(f"proc/{third}/stdout") == f"{digest}  -\n"

        sender = cluster.start("sh echo some; exec sleep 1d", on="name=a")
        receiver = cluster.start(READER, f"splice {sender} 1 0", on="name=b")
        await_output(cluster, receiver, "some\n")
        cluster.kill("a")
        cluster.await_info("nodes/a", state="down")
        cluster.write("ctl", "forget a\n")
        assert cluster.wait(receiver) != 0
        assert "its splice from" in cluster.info(f"proc/{receiver}")["reason"]
        assert cluster.read(f"proc/{receiver}/stdout") == "some\n"


def test_an_ended_group_feeds_by_rank_by_member_and_merged(cluster):
    group = cluster.start("sh echo $UEM_RANK; echo error$UEM_RANK >&2", on="num=2")
    cluster.wait(group)
    ranks = cluster.start(f"splice {group} 1 0", "exec cat", on="num=2")
    queued = cluster.start(f"splice {group}/1 2 0", "exec cat", directory="queue")
    merged = cluster.start("exec sort", f"splice {group} 1 0")
    assert [cluster.read(f"proc/{ranks}/{it}/stdout") for it in (0, 1)] == ["0\n", "1\n"]
    assert cluster.read(f"proc/{queued}/stdout") == "error1\n"
    assert cluster.read(f"proc/{merged}/stdout") == "0\n1\n"


def test_a_released_sender_is_no_end_of_input_for_any_job_after_it(cluster):
    sender = cluster.start("sh echo some; exec sleep 1d")
    middle, piped = cluster.start(), cluster.start()
    tell(cluster, piped, f"splice {middle} 2 0", READER)
    tell(cluster, middle, f"splice {sender} 1 0", READER)
    last = cluster.start(READER, f"splice {middle} 1 0")
    await_output(cluster, last, "some\n")
    tell(cluster, sender, "release")
    for job in middle, piped, last:
        assert cluster.wait(job) != 0
        assert "its splice from" in cluster.info(f"proc/{job}")["reason"]
        assert "the end" not in cluster.read(f"proc/{job}/stdout")
