"""An answer is whole, or gives what there is, names what is missing and fails."""

import errno
import json
import time

import pytest

from harness.cluster import Cluster
from harness.gates import Gated
from harness.waiting import eventually
from uemfs.jobs import search_hints
from uemfs.tree.gathering import Gaps


def test_jobs_that_together_outgrow_a_frame_are_all_listed(small):
    command = "exec echo " + "x" * 100_000
    leavings = small.log("root").count("b has left")
    on = {"on": "nowhere", "directory": "queue", "home": "b"}
    jobs = [small.start("tag name=long", command, **on) for _ in range(40)]
    listed = json.loads(small.uem("ps", "--json", "name=long").stdout)
    assert [(it["id"], len(it["command"])) for it in listed] == [(it, 100_005) for it in jobs]
    small.write("proc/query/name=long/ctl", "kill\n")
    eventually(lambda: small.read("proc/query/name=long/status").count("exit") == len(jobs))
    assert small.read("proc/query/name=long/info").count("x" * 100_000) == len(jobs)
    small.write("proc/query/name=long/ctl", "release\n")
    assert small.log("root").count("b has left") == leavings


def test_a_home_that_is_down_is_named_by_all_that_need_it_and_by_no_other(small):
    here = Gated(small, "name=a", "tag name=both").running().id
    there = Gated(small, "name=a", "tag name=both", home="b").running().id
    small.kill("b")
    try:
        small.await_info("nodes/b", state="down")
        for command in "ps", "ps -a", "top --once", "ls proc", "cat proc/query/name=both/status":
            done = small.uem(*command.split(), status=1)
            assert here in done.stdout and there not in done.stdout
            assert "the jobs of b, which does not answer, are missing" in done.stderr
        for command in "ls proc", "cat proc/query/name=both/info", "ls views/user/*/both/":
            printed = small.sh(f"! {command}")
            assert here in printed and "Host is down" in printed
        small.sh("! tar cf $SCRATCH/copy proc/query/name=both/status")
        with small.connect() as api:
            with pytest.raises(OSError, match="forget b") as missing:
                api.jobs("name=both")
            assert missing.value.errno == errno.EHOSTDOWN
            assert [it["id"] for it in missing.value.found] == [here]
            with pytest.raises(OSError, match="jobs of b"):
                api.ls("proc/query/name=perhaps-at-b")
            assert [it["id"] for it in api.jobs(f"id={here}")] == [here]
        assert "down" in small.uem("nodes").stdout
        small.sh("ls . nodes cloud views/phys proc/query/state=down; cat proc/query/kind=node/jobs")
        with pytest.raises(OSError, match="`kill` reached 1 of the matches, but the jobs of b"):
            small.write("proc/query/name=both/ctl", "kill\n")
        assert small.wait(here) == 143
    finally:
        small.restart("b")
        small.await_info("nodes/b", state="up")
    assert there in small.uem("ps").stdout


def test_a_home_that_is_down_spoils_no_search_that_its_jobs_could_not_match(small):
    job = Gated(small, "name=a", home="b")
    job.end()
    ended, user = int(float(job.info["ended"])), job.info["user"]
    time.sleep(4 * search_hints.DELAY_S)  # what it then tells the root shows in no file
    small.kill("b")
    try:
        small.await_info("nodes/b", state="down")
        for terms in "state=queued,running", f"ended={ended + 3}..", "user=daemon":
            small.uem("ps", terms)
        for terms in "state=done", f"ended={ended - 1}..", f"user={user}":
            assert "`echo forget b > ctl`" in small.uem("ps", terms, status=1).stderr
    finally:
        small.restart("b")
        small.await_info("nodes/b", state="up")


def test_a_server_that_is_cut_off_says_so(small):
    job = Gated(small, "name=a", home="a").running().id
    small.kill("root")
    try:
        small.await_info("", via="a", parent="")
        for command, shown in ("ps", job), ("nodes", "\na "):
            done = small.uem(command, via="a", status=1)
            assert shown in done.stdout and "all beyond root is missing" in done.stderr
        assert small.uem("run", "echo", "usable", via="a").stdout == "usable\n"
    finally:
        small.restart("root")
        small.await_info("nodes/a", state="up")
        small.await_info("nodes/b", state="up")


def test_a_home_that_erred_is_not_taken_for_one_with_no_match():
    gaps = Gaps()
    gaps.homes = {"n1": OSError(errno.ENOENT, "it broke"), "n2": OSError(errno.EIO, "so did it")}
    with pytest.raises(OSError, match="n1 are missing: it broke; so are those of n2") as error:
        gaps.check()
    assert error.value.errno == errno.EIO


def test_a_registry_that_is_away_is_missed_though_it_had_no_jobs():
    """It may have taken some since, so a bulk kill must not claim to have reached all."""
    with Cluster("name=a", racks=1, mount=False) as cluster:
        job = cluster.start("tag name=q", "exec true", on="rack=nowhere", directory="queue")
        cluster.kill("rack1")
        cluster.await_info("nodes/rack1", state="down")
        with pytest.raises(OSError, match="rack1") as caught:
            cluster.write("proc/query/name=q/ctl", "kill\n")
        assert caught.value.errno == errno.EHOSTDOWN
        assert cluster.wait(job) == 143
        cluster.write("ctl", "forget rack1\n")
        assert job in cluster.ls("proc/query/name=q")
