"""A daemon is stopped for longer than `lost_after`, or is away while jobs end."""

import errno
import json
import time
from contextlib import contextmanager

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back, edit_store, number, take_away
from uemfs.model.events import Submitted
from uemfs.peer import uptime
from uemfs.store.database import pack


@contextmanager
def stopped(site, name):
    daemon = site.daemons()[name]
    daemon.suspend()
    try:
        yield
    finally:
        daemon.resume()


def test_the_clock_leaves_out_the_time_between_ticks(monkeypatch):
    moment = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: moment)
    uptime.tick()
    before = uptime.now()
    moment += 100
    assert uptime.has_just_resumed()
    uptime.tick()
    moment += 0.5
    uptime.stop()
    assert uptime.now() - before == pytest.approx(uptime.LONGEST_GAP_S + 0.5)
    moment += 100
    assert uptime.now() - before == pytest.approx(uptime.LONGEST_GAP_S + 100.5)


def test_a_stopped_registry_costs_neither_its_own_jobs_nor_those_whose_reports_it_passes_on():
    settings = {"lost_after": "2s"}
    with Cluster("name=a cpus=8", "name=b", settings=settings, mount=False) as site:
        own, passing = (Marked(site, on="name=a", home=it).exec().running() for it in ("root", "b"))
        ending = Marked(site, on="name=a").exec().running()
        inner = Marked(site, on=f"in={site.start(on='name=a')}").exec().running()
        with stopped(site, "root"):
            ending.open_gate().await_death()
            ended_by = time.time()
            # A link takes over twice this `lost_after` to count as dead.
            eventually(lambda: all("the parent root is gone" in site.log(it) for it in "ab"))
        bring_back(site)
        for job in own, passing, ending, inner:
            job.open_gate().assert_ran_once()
        assert float(site.info(ending.path)["ended"]) < ended_by + 1


@pytest.mark.parametrize("absent", ["root", "a"])
def test_an_outage_does_not_lengthen_a_job(site, absent):
    job = Marked(site, on="name=a").exec().running()
    late = Marked(site, on="name=a").open_gate()
    site.kill(absent)
    if absent == "a":
        late.exec()
    job.open_gate().await_death()
    ended_by = time.time()
    time.sleep(2)  # the outage itself
    back_at = time.time()
    bring_back(site, absent)
    assert site.wait(job.id) == 7

    def line_of(name, key):
        lines = map(json.loads, site.read(name).splitlines())
        return next(it for it in lines if it.get(key) == job.id and it.get("ended"))

    events = {
        it["event"]: it["time"]
        for it in map(json.loads, site.read(f"{job.path}/events").splitlines())
    }
    ends = [float(site.info(job.path)["ended"]), events["exited"], events["ended"]]
    ends += (line_of(name, "id")["ended"] for name in ("history", "trace"))
    assert all(events["started"] <= end < ended_by + 1.5 for end in ends), ends
    if absent == "a":
        late.assert_ran_once()
        assert float(site.info(late.path)["started"]) > back_at


def test_a_reservation_that_lapses_ends_its_job_unless_that_came_from_the_queue(hasty_site):
    site = hasty_site
    direct, queued = (Marked(site, on="name=a").open_gate() for _ in range(2))
    user = site.info(queued.path)["user"]
    site.kill("a")
    for job in direct, queued:
        job.exec()
    site.kill("root")
    # The queue starts a job as soon as it has placed it, so no real one can be caught between.
    sql = "UPDATE events SET event = ? WHERE number = ? AND seq = 0"
    edit_store(site, "root", sql, pack(Submitted(user, (), "queue")), number(queued.id))
    site.restart("a")
    eventually(lambda: all(f"{it.id} is revoked" in site.log("a") for it in (direct, queued)))
    bring_back(site, "root")
    queued.assert_ran_once()
    info = site.await_info(direct.path, state="killed")
    assert info["reason"] == "its home was away for too long before it started"
    assert not direct.starts


def test_a_job_after_others_outlasts_their_release_and_the_absence_of_their_homes(site):
    first, elsewhere, last = (
        site.start("exec cat", on="name=a", home=home) for home in ("root", "b", "root")
    )
    follower = site.start("exec true", on=f"after={first},{elsewhere},{last}", directory="queue")
    for job in elsewhere, first:
        site.write(f"proc/{job}/ctl", "eof\n")
        assert site.wait(job) == 0
    site.write(f"proc/{first}/ctl", "release\n")
    assert (
        site.wait(site.start("exec true", on=f"after={first},{elsewhere}", directory="queue")) == 0
    )
    take_away(site, "b")
    bring_back(site, "root")
    site.write(f"proc/{last}/ctl", "eof\n")
    assert site.wait(follower) == 0


def test_eof_to_one_member_leaves_a_task_list_open(site):
    job = site.start(on="num=2")
    site.write(f"proc/{job}/tasks", "echo one\n", append=True)
    with pytest.raises(OSError, match="to end the whole list") as refusal:
        site.write(f"proc/{job}/1/ctl", "eof\n")
    assert refusal.value.errno == errno.EINVAL
    site.write(f"proc/{job}/tasks", "echo two\n")
    assert sorted(site.read(f"proc/{job}/stdout").split()) == ["one", "two"]
