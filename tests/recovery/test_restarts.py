"""A daemon gets SIGKILL and is started again."""

import errno
import random
import sys
from contextlib import suppress

import psutil
import pytest

from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back, files_of, take_away

HOLDER = """
import sys, uemfs
job = uemfs.connect().allocate()
job.exec("sh", "-c", "echo $$; exec cat")
print(job.id, next(job.stream()).decode(), end="", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("home", "victims"),
    [("root", "root"), ("root", "a"), ("a", "a"), ("b", "root"), ("b", "b"), ("b", "root a b")],
)
def test_jobs_at_every_stage_run_once_and_keep_their_output(site, home, victims):
    here = {"on": "name=a", "home": home}
    ended = Marked(site, **here).open_gate().exec()
    assert site.wait(ended.id) == 7
    allocated = Marked(site, **here)
    running, ending = (Marked(site, **here).exec().running() for _ in range(2))
    unplaced = Marked(site, **here, directory="queue")
    queued = Marked(site, on="name=a/cpus=7", home=home, directory="queue").exec()
    site.await_info(queued.path, state="queued")
    before = site.info(ended.path)

    for victim in victims.split():
        site.kill(victim)
    ending.open_gate().await_death()
    bring_back(site, *victims.split())

    assert site.info(ended.path) == before
    states = [site.info(it.path)["state"] for it in (allocated, running, unplaced, queued)]
    assert states == ["new", "running", "new", "queued"]
    jobs = ended, ending, allocated.exec(), running, unplaced.exec(), queued
    for job in jobs:
        job.open_gate()
    for job in jobs:
        job.assert_ran_once()
    assert site.start(**here) not in {job.id for job in jobs}


def test_a_start_that_the_crash_cut_short_is_made_once(site):
    job = Marked(site, on="name=a").open_gate()
    daemon = site.daemons()["a"]
    launchers = eventually(lambda: daemon.children(recursive=True), lambda it: len(it) == 2)
    for process in launchers:  # the zygote and its spare
        process.suspend()
    try:
        job.exec()
        assert files_of(site, "a", job.id)
        site.kill("a")
    finally:
        for process in launchers:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert not job.starts
    bring_back(site, "a")
    job.assert_ran_once()


@pytest.mark.parametrize("streams_elsewhere", [(), ("stdout /dev/null", "stderr /dev/null")])
def test_a_member_that_died_with_its_shepherd_is_lost_and_not_repeated(site, streams_elsewhere):
    job = Marked(site, *streams_elsewhere, on="name=a").exec().running()
    site.kill("a")
    psutil.Process(job.starts[0][1]).parent().kill()
    bring_back(site, "a")
    assert site.wait(job.id) == 255
    assert "shepherd process died" in site.info(job.path)["reason"]
    job.await_death()
    assert len(job.starts) == 1


def test_a_kill_ordered_while_the_node_is_away_outlasts_the_home(site):
    job = Marked(site, on="name=a").exec().running()
    take_away(site, "a")
    site.write(f"{job.path}/ctl", "kill\n")
    bring_back(site, "root", "a")
    assert site.wait(job.id) == 143
    assert site.info(job.path)["state"] == "killed"


def test_merged_output_keeps_its_order(site):
    job = site.start("label", "exec cat", on="num=2")
    wanted = b""
    with site.connect() as api:
        chunks = api.job(job).stream()
        for rank, victim in (1, "root"), (0, "a"), (1, None), (0, None):
            line = f"line {len(wanted)}\n"
            site.write(f"proc/{job}/{rank}/stdin", line, append=True)
            wanted += f"{rank}: {line}".encode()
            assert wanted.endswith(next(chunks))
            if victim:
                bring_back(site, victim)
        site.write(f"proc/{job}/ctl", "eof\n")
        assert not list(chunks)
    assert site.read(f"proc/{job}/stdout", via="b").encode() == wanted


@pytest.mark.parametrize("victim", ["root", "a"])
def test_input_goes_on_from_the_same_byte(site, victim):
    """More than a window of it has been taken, and the home must learn that again."""
    data, cut = random.Random(1).randbytes(10_000_000), 9_000_000
    job = site.start("exec cat", on="name=a")
    site.write(f"proc/{job}/stdin", data[:cut], append=True)
    with site.connect() as api:
        eventually(lambda: sum(map(len, api.job(job).stream(follow=False))) == cut)
        bring_back(site, victim)
        api.job(job).feed(data[cut:])
        assert api.job(job).stdout() == data


def test_a_held_job_waits_for_its_client_but_not_for_ever(site):
    stays, goes = (site.spawn(sys.executable, "-c", HOLDER) for _ in range(2))
    (kept, _), (dropped, pid) = (it.stdout.readline().split() for it in (stays, goes))
    site.kill("root")
    goes.kill()
    bring_back(site, "root")
    eventually(lambda: dropped not in site.ls("proc") and not psutil.pid_exists(int(pid)))
    assert site.info(f"proc/{kept}")["state"] == "running"
    stays.kill()
    eventually(lambda: kept not in site.ls("proc"))


def test_a_node_serves_its_members_while_their_home_is_away(site):
    job, other = (Marked(site, on="name=a", home="b").exec().running() for _ in range(2))
    take_away(site, "b")
    with pytest.raises(OSError, match="b is down") as caught:
        site.write(f"{job.path}/ctl", "kill\n")
    assert caught.value.errno == errno.EHOSTDOWN

    assert {job.id, other.id} <= set(site.ls("nodes/a/proc"))
    assert site.info(f"nodes/a/{job.path}")["state"] == "running"
    site.write(f"nodes/a/{other.path}/ctl", "kill\n")
    job.open_gate()
    assert site.read(f"nodes/a/{job.path}/stdout") == job.OUTPUT
    assert [site.read(f"nodes/a/{it.path}/wait") for it in (job, other)] == ["7\n", "143\n"]

    bring_back(site, "b")
    job.assert_ran_once()
    assert site.wait(other.id) == 143
    assert "killed on a" in site.info(other.path)["reason"]


def test_what_admins_have_set_persists(site):
    job = site.start("tag colour=red", "exec true")
    site.write("nodes/a/ctl", "tag shelf=top\ndrain new fans\n")
    site.write("nodes/b/ctl", "reserve daemon 2100-01-01 2100-01-02\n")
    site.write("ctl", "tag owner=physics\nview shelves shelf\n")
    policy = site.info("policy")
    site.write("policy/ctl", "place spread\ndiscipline fcfs\n")
    try:
        reserved = site.info("nodes/b")["reserved"]
        for name in "root", "a", "b":
            site.kill(name)
        site.restart("root")
        assert site.info("nodes/a")["state"] == "down"
        bring_back(site, "a", "b")

        a = site.await_info("nodes/a", state="drained")
        assert (a["reason"], a["shelf"]) == ("new fans", "top")
        assert site.info("nodes/b")["reserved"] == reserved
        assert site.info()["owner"] == "physics"
        assert site.info(f"proc/{job}")["colour"] == "red"
        assert "a" in site.ls("views/shelves/top")
        assert {"place": "spread", "discipline": "fcfs"}.items() <= site.info("policy").items()
    finally:
        site.write("nodes/a/ctl", "untag shelf\nresume\n")
        site.write("nodes/b/ctl", "unreserve daemon\n")
        site.write("policy/ctl", f"place {policy['place']}\ndiscipline {policy['discipline']}\n")
