"""Live figures: what nodes measure of a job, and what its program reports."""

import json
import os
import sys
import time
from types import SimpleNamespace

import pytest

import uemfs
from harness.cluster import UEM, Cluster
from harness.waiting import eventually
from uemfs.client import own
from uemfs.jobs.job import MAX_EDITS

MIB = 1 << 20
HUNGRY = f"""
import threading, time
ballast = b"x" * {64 * MIB}
threading.Thread(target=time.sleep, args=(1000,)).start()
while True: pass
"""
REPORTING = """
import os, sys, uemfs
for step in range(101):
    uemfs.progress(step, 200)
uemfs.figure(steps_per_s=1 / 3, phase="two words", gone=1)
uemfs.figure(gone=None)
try:
    uemfs.figure(**{"no good": 1})
except ValueError:
    print(uemfs.share() == len(os.sched_getaffinity(0)))
"""


def python(source):
    return json.dumps(["exec", sys.executable, "-c", source])


def test_use_is_measured_and_shows_on_every_server(cluster):
    job = cluster.start(python(HUNGRY), on="name=a/num=1", via="b")
    info = cluster.await_info(f"proc/{job}", via="c", threads=2, share=1)
    assert 0 < float(info["cpus_used"]) < 1.1
    assert 64 * MIB < int(info["mem_used"]) < 128 * MIB
    assert (info["progress"], info["estimated_end"]) == ("", "")
    assert cluster.info(f"proc/{job}/0")["threads"] == "2"
    assert cluster.info(f"nodes/a/proc/{job}")["threads"] == "2"
    assert job in cluster.ls("proc/query/threads=2/mem_used=64M..")


def test_a_node_shows_the_sum_of_its_jobs_however_small(cluster):
    job = cluster.start("sh while sleep 0.1; do timeout 0.02 yes; done > /dev/null", on="name=b")
    eventually(
        lambda: {float(cluster.info(it)["cpus_used"] or 0) for it in (f"proc/{job}", "nodes/b")},
        lambda used: len(used) == 1 and 0 < min(used) < 0.25,
    )
    cluster.write(f"proc/{job}/ctl", "kill\n")
    cluster.await_info("nodes/b", cpus_used=0)


def test_the_figures_of_members_add_up(cluster):
    job = cluster.start("procs 2", "exec sleep 1000", on="num=2/cpus=2")
    cluster.await_info(f"proc/{job}", threads=4, share=4, cpus_used=0)
    cluster.write(f"proc/{job}/3/ctl", "kill\n")
    cluster.await_info(f"proc/{job}", threads=3)


def test_progress_gives_an_estimated_end(cluster):
    job = cluster.start("exec sleep 1000", on="time=1h")
    info = cluster.info(f"proc/{job}")
    started = float(info["started"])
    assert float(info["estimated_end"]) == pytest.approx(started + 3600, abs=0.01)
    before = time.time()
    cluster.write(f"proc/{job}/ctl", "progress 1%\n")
    after, end = time.time(), float(cluster.info(f"proc/{job}")["estimated_end"])
    assert 100 * (before - started - 0.001) <= end - started <= 100 * (after - started + 0.001)
    for text, shown in {"0": "0", ".5": "0.5", "1e-1": "0.1", "2/3": "0.666", "1": "1"}.items():
        cluster.write(f"proc/{job}/ctl", f"progress {text}\n")
        assert cluster.info(f"proc/{job}")["progress"] == shown


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"progress {text}"
            for text in ("50", "-0.1", "nan", "1/0", "101%", "0,5", "1e999/1e999")
        ),
        *("figure a=1 b", "figure =1", "figure a/b=1", "figure a=" + "x" * 101),
        "figure " + " ".join(f"k{number}=1" for number in range(33)),
    ],
    ids=lambda line: line[:20],
)
def test_a_bad_report_changes_nothing(cluster, line):
    job = cluster.start("exec sleep 1000")
    with pytest.raises(OSError, match=r"progress|figure"):
        cluster.write(f"proc/{job}/ctl", f"{line}\n")
    info = cluster.info(f"proc/{job}")
    assert info["progress"] == "" and not [key for key in info if key.startswith("figure.")]


def test_a_tag_stands_in_place_of_a_figure_with_an_everyday_name(cluster):
    job = cluster.start("tag threads=8 progress=half", "exec sleep 1000")
    cluster.await_info(f"proc/{job}", share=1, threads=8, progress="half")
    cluster.write(f"proc/{job}/ctl", "untag threads\nprogress 0.6\n")
    cluster.await_info(f"proc/{job}", threads=1, progress=0.6)
    with pytest.raises(OSError, match="belongs to the system"):
        cluster.write(f"proc/{job}/ctl", "tag cpus_used=0\n")


def test_a_newcomer_is_sampled_however_far_off_the_next_round_is(cluster):
    crowd = "import threading, time; [threading.Timer(1000, int).start() for _ in range(1000)]"
    first = cluster.start(python(crowd), on="name=c")
    eventually(lambda: int(cluster.info(f"proc/{first}")["threads"] or 0) > 100)
    second = cluster.start("exec sleep 10", on="name=c")
    cluster.await_info(f"proc/{second}", threads=1)


def test_reports_are_not_stored_but_the_last_ones_stay(cluster):
    job = cluster.start("exec sleep 1000")
    lines = "".join(f"figure step={step}\n" for step in range(MAX_EDITS + 1))
    cluster.write(f"proc/{job}/ctl", lines + "progress 0.9\ntag name=kept\nkill\n")
    assert len(cluster.read(f"proc/{job}/events").splitlines()) < 12
    info = cluster.info(f"proc/{job}")
    assert (info["figure.step"], info["progress"]) == (str(MAX_EDITS), "0.9")
    with pytest.raises(OSError, match="has ended"):
        cluster.write(f"proc/{job}/ctl", "progress 1\n")


def test_a_program_reports_from_python_or_a_shell(cluster):
    job = cluster.start(python(REPORTING), on="name=d", via="a")
    assert cluster.read(f"proc/{job}/stdout") == "True\n"
    wanted = {"progress": 0.5, "figure.steps_per_s": 0.333333, "figure.phase": "two words"}
    assert "figure.gone" not in cluster.await_info(f"proc/{job}", state="done", **wanted)
    script = "echo progress 3/4 > $UEM_ROOT/proc/$UEM_JOB/ctl; cat $UEM_ROOT/proc/$UEM_JOB/info"
    assert "\nprogress=0.75\n" in cluster.uem("run", "--", "sh", "-c", script).stdout


def test_figures_cross_to_a_peer():
    with Cluster("name=a rack=rack1", "name=b rack=rack2", racks=2, mount=False) as sites:
        sites.kill("root")  # which leaves the two racks as peers
        sites.await_info("nodes/b", via="a", state="up")
        sites.await_info("nodes/a", via="b", state="up")
        script = f"{UEM} write proc/$UEM_JOB/ctl progress 0.5; exec sleep 1000"
        job = sites.start(f"sh {script}", on="name=b", via="a")
        for server in ("rack1", "rack2", "b"):
            sites.await_info(f"proc/{job}", via=server, progress=0.5, threads=1)


def test_outside_a_job_reports_do_nothing(monkeypatch):
    monkeypatch.delenv("UEM_JOB", raising=False)
    uemfs.progress(1, 2)
    uemfs.progress(0.1 * 3, 0.3)
    monkeypatch.setenv("UEM_JOB", "a.1")
    monkeypatch.setenv("UEM_ADDR", "/no/such/socket")
    uemfs.figure(rate=1)
    with pytest.raises(ValueError, match="from 0 to 1"):
        uemfs.progress(50)


def test_a_server_that_is_slow_to_fail_is_not_asked_at_every_step(monkeypatch):
    def fail(*arguments):
        clock[0] += 5
        raise TimeoutError

    clock = [100.0]
    monkeypatch.setenv("UEM_JOB", "a.1")
    monkeypatch.setenv("UEM_ADDR", "/no/such/socket")
    monkeypatch.setattr(own, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(own, "_paused_until", 0)
    monkeypatch.setattr(own, "_sessions", {os.getpid(): SimpleNamespace(write_file=fail)})
    for step in range(1000):
        uemfs.progress(step, 1000)
        clock[0] += 1
    assert 1110 < clock[0] < 1150


def test_a_task_list_shows_its_progress(cluster):
    job = cluster.start()
    cluster.write(f"proc/{job}/tasks", "true\nfalse\ntrue\nsleep 1000\n")
    eventually(lambda: cluster.info(f"proc/{job}").get("progress") == "0.75")
    assert cluster.info(f"proc/{job}")["estimated_end"]
