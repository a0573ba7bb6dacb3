"""`set`, `stop` and `start` for jobs that wait."""

import errno

import pytest

from harness.cluster import Cluster
from harness.gates import Gated
from harness.waiting import eventually


def tell(cluster, job, line):
    cluster.write(f"proc/{job}/ctl", f"{line}\n")


def test_a_waiting_job_changes_any_term_and_keeps_its_age(cluster):
    on_a, on_b = (Gated(cluster, f"name={it}/cpus=4").running() for it in "ab")
    old, young = Gated(cluster, "name=a/cpus=4/time=1h/x86"), Gated(cluster, "name=b/cpus=4")
    before, _ = old.waiting(), young.waiting()
    tell(cluster, old.id, "set NAME=b time=+30m x86= mem=64M/prefer:os=mos")
    info = old.waiting()
    assert info["terms"] == "cpus=4/NAME=b/time=5400s/mem=64M/prefer:os=mos"
    assert (info["time"], info["submitted"]) == ("5400", before["submitted"])
    on_b.end()
    old.running(nodes="b", mem=64 << 20)
    tell(cluster, young.id, f"set after={on_a.id} name=c")
    cluster.await_info(f"proc/{young.id}", reason=f"waiting for {on_a.id} to succeed")
    tell(cluster, young.id, "set after=")
    young.running(nodes="c")


def test_impossible_changes_are_refused_by_name_and_change_nothing(cluster):
    failed = cluster.start("exec false")
    cluster.wait(failed)
    job = cluster.start("stop", "procs 2", "exec true", on="cpus=2/mem=64M", directory="queue")
    before = cluster.info(f"proc/{job}")
    for words, fault in {
        "mem=128M time=5": "'5' is ambiguous",
        "cpus=64": "cpus=64 is short",
        "cpus=1": "takes 2 CPUs",
        "memory=4G": "did you mean mem=",
        "time=+1h": "has no time= to count from",
        "mem=-1G": "would leave it no mem",
        "mem=1G mem=2G": "mem is given twice",
        "gpus=": "has no term gpus",
        "queue=long": "there is no queue 'long'",
        "policy=nonesuch": "nonesuch",
        "priority=high": "a priority is a whole number",
        f"after={job}": "cannot wait for itself",
        f"after={failed}": "that job is failed",
        "after=root.999999": "there is no job root.999999",
        "mem 4G": "write mem=SIZE",
        "name=sweep": "use `tag name=NEW`",
        "/": "give the terms",
    }.items():
        with pytest.raises(OSError, match=fault):
            tell(cluster, job, f"set {words}")
    assert cluster.info(f"proc/{job}") == before
    with pytest.raises(ProcessLookupError, match="has ended; `requeue K=V`"):
        tell(cluster, failed, "set mem=1G")


def test_a_stopped_job_waits_holds_nothing_and_is_not_released_by_mistake(cluster):
    busy = Gated(cluster, "name=a/cpus=3").running()
    wide, small = Gated(cluster, "name=a/cpus=4"), Gated(cluster, "name=a")
    wide.waiting(), small.waiting()
    tell(cluster, wide.id, "stop")
    small.end()
    busy.end()
    cluster.await_idle()
    assert wide.info["state"] == "queued"
    assert wide.info["reason"].endswith("`start` lets it run")
    with pytest.raises(OSError, match="`start` lets it run") as refusal:
        tell(cluster, wide.id, "release")
    assert refusal.value.errno == errno.EBUSY
    tell(cluster, wide.id, "start")
    wide.end()


def test_a_stopped_job_says_so_while_its_home_waits_for_its_nodes():
    with Cluster("name=a cpus=1", mount=False) as cluster:
        job = cluster.start("stop", "exec true", on="name=nowhere", directory="queue")
        cluster.kill("a")
        cluster.restart("root")
        assert cluster.info(f"proc/{job}")["reason"].startswith("stopped by")


def test_a_job_whose_open_is_blocked_can_be_changed(cluster):
    Gated(cluster, "name=a/cpus=4").running()
    opener = cluster.spawn_sh("cat wait/name=a/app=blocked/clone")
    [job] = eventually(lambda: _job_ids_in(cluster.ls("proc/query/app=blocked/state=queued")))
    tell(cluster, job, "stop\nset name=b")
    assert cluster.info(f"proc/{job}")["nodes"] == ""
    tell(cluster, job, "start")
    assert opener.stdout.read() == f"{job}\n"
    assert cluster.info(f"proc/{job}")["nodes"] == "b"


def _job_ids_in(names, home="root."):
    return [name for name in names if name.startswith(home)]


@pytest.mark.parametrize("line", ["", "spot/"])
def test_priority_reorders_waiting_jobs(cluster, line):
    busy = Gated(cluster, "name=a/cpus=4").running()
    jobs = [Gated(cluster, f"{line}name=a/cpus=4{more}") for more in ("", "/priority=1", "")]
    tell(cluster, jobs[2].id, "set priority=2")
    for job in jobs:
        job.waiting()
    assert jobs[2].info["priority"] == "2"
    for job in busy, *reversed(jobs):
        job.end()


def test_a_job_that_waits_for_its_submitters_cpus_says_so_and_holds_up_nobody(cluster):
    script = "uem submit --on name=a/cpus=4 -- true; uem run --on name=a/cpus=3/app=inner -- true"
    outer = cluster.uem("submit", "--on", "name=a/cpus=2", "--", "sh", "-c", script).stdout.strip()
    [attached] = eventually(lambda: _job_ids_in(cluster.ls("proc/query/app=inner"), "a."))
    submitted = cluster.read(f"proc/{outer}/log/stdout").strip()
    for job in attached, submitted:
        eventually(
            lambda job=job: cluster.info(f"proc/{job}")["reason"],
            lambda reason: reason.startswith(f"waiting for cpus held by {outer}, which submitted"),
        )
    Gated(cluster, "name=a/cpus=2").end()
    tell(cluster, outer, "kill")
    assert cluster.wait(submitted) == 0
