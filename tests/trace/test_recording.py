"""What real daemons put in `trace`, and how long they keep it."""

import errno
import json
import os
import sys

import pytest

from harness.cluster import Cluster
from harness.gates import Gated
from harness.needs import need
from harness.waiting import eventually
from tests.trace import pypop
from tests.trace.readers import Paraver, table

# A process with a second thread, and a child. It computes for a moment, and waits for its input.
FAMILY = """
import os, subprocess, sys, threading, time
child = subprocess.Popen(["cat"])
waiter = threading.Thread(target=child.wait)
waiter.start()
while time.process_time() < 0.2:
    pass
print([os.getpid(), waiter.native_id, child.pid, sorted(os.sched_getaffinity(0))], flush=True)
"""


@pytest.fixture(scope="module")
def site():
    with Cluster("name=a cpus=2", "name=b cpus=2", settings={"retention": "1s"}, racks=1) as site:
        yield site


def lines_of(site, job, via="root"):
    """Its own line and those of its nodes, once that has come."""

    def look():
        lines = map(json.loads, site.read("trace", via).splitlines())
        return [it for it in lines if job in (it.get("id"), it.get("job"))]

    lines = eventually(look, lambda lines: any(it["kind"] == "job" for it in lines))
    return next(it for it in lines if "id" in it), [it for it in lines if "job" in it]


def test_events_threads_and_cpus_outlast_the_job_and_the_registry(site):
    job = site.start(json.dumps(["exec", sys.executable, "-Ic", FAMILY]), on="name=a", via="b")
    pid, tid, child, cpus = json.loads(eventually(lambda: site.read(f"proc/{job}/log/stdout")))
    site.await_info(f"proc/{job}", threads=3)
    site.write(f"proc/{job}/ctl", "eof\n")
    events = [json.loads(it) for it in site.read(f"proc/{job}/events").splitlines()]
    before = lines_of(site, job)
    eventually(lambda: job not in site.ls("proc"))
    site.restart("root")
    line, activities = lines_of(site, job, via="a")
    assert (line, activities) == before
    assert [it | {"job": job} for it in line["events"]] == events
    history = json.loads(next(it for it in site.read("history").splitlines() if f'"{job}"' in it))
    assert history.items() < line.items() and "events" not in history
    threads = {tuple(thread[1:3]) for it in activities for thread in it["threads"]}
    assert threads == {(pid, pid), (pid, tid), (child, child)}
    assert activities[0]["pinnings"] == [[0, 0, cpus]]
    used_s = sum(use[2] for it in activities for use in it["use"])
    assert used_s == pytest.approx(line["cpu_seconds"], abs=0.03) and used_s > 0.15
    site.await_idle()


def test_a_job_that_ends_while_the_top_is_away_is_sent_up_later(site):
    job, rack = site.start("exec cat", on="name=a", home="a"), site.info(via="a")["parent"]
    site.kill("root")
    site.await_info("", via=rack, parent="")
    site.write(f"proc/{job}/ctl", "eof\n", via="a")
    lines_of(site, job, via=rack)
    site.restart("root")
    assert "freed" in lines_of(site, job)[1][-1]
    site.await_idle()


def test_a_restarted_node_goes_on_recording(site):
    job = site.start("sh read line; cat; true", on="name=a")
    site.restart("a")
    site.write(f"proc/{job}/stdin", "start cat\n", append=True)
    site.await_info(f"proc/{job}", threads=2)
    site.write(f"proc/{job}/ctl", "eof\n")
    [activity] = lines_of(site, job)[1]
    assert activity["adopted"] and activity["pinnings"]
    assert {thread[3] for thread in activity["threads"]} == {"sh", "cat"}


def test_a_cpu_that_is_lent_is_recorded(site):
    need(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    site.write("policy/ctl", "discipline coallocate\n")
    lender = Gated(site, "name=b/cpus=2", "malleable").running()
    borrower = Gated(site, "name=b", "malleable").running()
    lender.running(share=1)
    borrower.end()
    lender.end()
    site.write("policy/ctl", "discipline easy\n")
    first, then, *_ = (cpus for it in lines_of(site, lender.id)[1] for *_, cpus in it["pinnings"])
    assert (len(first), len(then)) == (2, 1) and {*then} < {*first}


def test_jobs_that_have_not_ended_are_cut_off_now(site):
    runs, waits = Gated(site, "name=a/cpus=2").running(), Gated(site, "name=a")
    done = site.uem("report", "--job", f"{runs.id},{waits.id}", "-o", "now.csv")
    assert "had not ended, which count in no mean: 2" in done.stderr
    rows = table(site.scratch / "now.csv")
    assert [(it["state"], it["run"]) for it in rows] == [("running", ""), ("queued", "")]
    runs.end()
    waits.end()


@pytest.mark.timeout(600)
def test_pypop_reads_the_paraver_trace_and_its_states_add_up_to_the_history(
    needs_package_index, site
):
    terms = "num=2/cpus=2", "cpus=2", "num=2", "cpus=1"
    jobs = [site.start("sh sleep 0.2", on=it, directory="queue") for it in terms]
    for job in jobs:
        lines_of(site, job)
    site.sh('cat trace > "$SCRATCH/saved"; cd "$SCRATCH"; uem trace saved -o whole.prv')
    history = [json.loads(it) for it in site.read("history").splitlines()]
    run_s = sum(it["ended"] - it["started"] for it in history)
    wait_s = sum(it["started"] - it["submitted"] for it in history)
    seconds = pypop.state_seconds(site.scratch / "whole.prv")
    assert (seconds[1], seconds[40]) == pytest.approx((run_s, wait_s), abs=1e-4)
    assert Paraver(site.scratch / "whole").seconds()["Running"] == pytest.approx(seconds[1])


def test_the_quota_drops_the_oldest_lines_and_history_makes_up_for_them():
    with Cluster("name=a cpus=2", settings={"trace_quota": "16K"}, mount=False) as site:
        with site.connect() as api:
            api.run(["true"])
            with api._session.open("trace", os.O_RDONLY) as early:
                for _ in range(39):
                    api.run(["true"])
                lines_of(site, "root.40")
                with pytest.raises(OSError, match="trace_quota") as refusal:
                    next(early.chunks())
        assert refusal.value.errno == errno.ERANGE
        kept = sum(it.stat().st_size for it in site.dir.glob("root/state/trace/*"))
        assert 12_000 < kept <= 16 * 1024
        lines = [json.loads(it) for it in site.read("trace").splitlines()]
        assert (lines[0]["node"], lines[0]["cpus"]) == ("a", 2)
        assert "root.1" not in {it.get("id") for it in lines}
        assert "no record from their nodes" in site.uem("report", "-o", "all.csv").stderr
        assert len(table(site.scratch / "all.csv")) == 40


def test_with_no_quota_nothing_is_kept():
    with Cluster("name=a", settings={"trace_quota": 0}, mount=False) as site:
        site.wait(site.start("exec true"))
        assert site.read("trace") == "" and site.read("history")
        assert "no CPU assignments were recorded" in site.uem("trace", "-o", "bare.json").stderr
