"""`set`, `stop` and `start` for jobs that wait."""

import errno

import pytest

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
    assert young.info["reason"] == f"waiting for {on_a.id} to succeed"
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
        "/": "give the terms",
    }.items():
        with pytest.raises(OSError, match=fault):
            tell(cluster, job, f"set {words}")
    assert cluster.info(f"proc/{job}") == before
    with pytest.raises(ProcessLookupError, match="has ended; `requeue mem=1G`"):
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


def test_a_job_whose_open_is_blocked_can_be_changed(cluster):
    Gated(cluster, "name=a/cpus=4").running()
    opener = cluster.spawn_sh("cat wait/name=a/app=blocked/clone")
    [job] = eventually(lambda: _job_ids_in(cluster.ls("proc/query/app=blocked/state=queued")))
    tell(cluster, job, "stop\nset name=b")
    assert cluster.info(f"proc/{job}")["nodes"] == ""
    tell(cluster, job, "start")
    assert opener.stdout.read() == f"{job}\n"
    assert cluster.info(f"proc/{job}")["nodes"] == "b"


def _job_ids_in(names):
    return [name for name in names if name.startswith("root.")]
