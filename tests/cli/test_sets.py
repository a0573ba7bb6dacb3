"""Queries as live sets: their `wait` and `events`, terms in commands, and `proc/self`."""

import errno
import json
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness.cluster import Cluster, finish
from harness.gates import Gated
from harness.needs import need_root
from harness.users import acting_as
from harness.waiting import eventually


def named(cluster, name, **where):
    return Gated(cluster, "", f"tag name={name}", **where)


def test_one_read_follows_jobs_of_several_homes_and_those_that_join(cluster):
    first, other = named(cluster, "set1").running(), named(cluster, "other")
    waiting = cluster.spawn_sh("cat proc/query/name=set1/wait")
    with cluster.connect("b") as api:
        events, seen = api.events("name=set1"), []

        def until(event, job):
            while not any((it["event"], it["job"]) == (event, job.id) for it in seen):
                seen.append(next(events))

        until("started", first)
        cluster.await_blocked("name=set1/wait")
        second = named(cluster, "set1", home="c")
        until("started", second)
        first.end(3)
        until("ended", first)
        assert waiting.poll() is None
        second.end(0)
        seen += events
    assert finish(waiting).stdout == "3\n"
    for job in first, second:
        own = map(json.loads, cluster.read(f"proc/{job.id}/events").splitlines())
        assert [it["event"] for it in seen if it["job"] == job.id] == [it["event"] for it in own]
    assert {it["job"] for it in seen} == {first.id, second.id}
    assert other.info["exit"] == ""
    assert "wait" not in cluster.ls("proc/query/name=set1")


def test_a_job_stays_in_the_set_and_a_released_one_is_no_success(cluster):
    job = named(cluster, "set2").running()
    with cluster.connect() as api:
        events = api.events("name=set2")
        next(events)
        api.job(job.id).ctl("tag", "name=renamed")
        with pytest.raises(TimeoutError):
            api.wait("name=renamed", timeout_s=0.1)
        api.job(job.id).release()
        assert [*events][-1]["exit"] in (143, 255)
        with pytest.raises(FileNotFoundError, match="no job satisfies"):
            api.wait("name=set2")


def test_a_wait_outlasts_the_home_and_the_registry():
    with Cluster("name=a", "name=b", mount=False) as cluster, ThreadPoolExecutor() as pool:
        ended, job = named(cluster, "x"), Gated(cluster, "name=b", "tag name=x", home="a").running()
        ended.end(0)
        cluster.kill("a")
        with cluster.connect() as api:
            waiting = pool.submit(api.wait, "name=x")
            cluster.await_blocked("/wait")
            cluster.restart("root")
            cluster.await_blocked("/wait")
            with pytest.raises(TimeoutError):
                api.wait("name=x", timeout_s=0.5)
            cluster.restart("a")
            cluster.await_info("nodes/a", state="up")
            job.finish(7)
            assert waiting.result() == 7


def test_commands_take_terms(cluster):
    jobs = [named(cluster, "set3").running() for _ in range(2)]
    spared = named(cluster, "set30").running()
    for words, status, cause in [
        (["kill", spared.id, "set3"], 1, "did you mean name=set3?"),
        (["kill", "name=none"], 1, "no job satisfies name=none/user="),
        (["wait", "name=none"], 1, "no job satisfies"),
        (["set", "name=set3", jobs[0].id], 2, "K=V is missing"),
    ]:
        assert cause in cluster.uem(*words, status=status).stderr
    cluster.uem("stop", "name=set3", "state=running")
    assert [it.info["state"] for it in (*jobs, spared)] == ["stopped", "stopped", "running"]
    cluster.uem("start", "name~^set3$")
    cluster.uem("kill", "name=set3")
    reported = cluster.uem("wait", "name=set3", status=143).stderr
    assert all(it.id in reported for it in jobs)
    assert spared.info["state"] == "running"


def test_terms_select_only_the_callers_jobs_unless_they_name_a_user(cluster):
    need_root()
    with acting_as("daemon"), cluster.connect() as theirs:
        job = theirs.read("queue/name=nowhere/clone").decode().strip()
        theirs.job(job).ctl("tag", "name=set4")
    with cluster.connect() as api:
        with pytest.raises(FileNotFoundError):
            api.ctl("name=set4", "kill")
        api.ctl("name=set4/user=daemon", "kill")
        assert api.wait("name=set4/user=daemon") == 143


def test_proc_self_is_the_callers_job_by_every_way_in(cluster):
    raw = "import os; from uemfs.client.session import Session as S; import sys;"
    raw += "print(S(sys.argv[1]).read_file('proc/self/ctl').decode(), end='')"
    script = f"""cat {cluster.root}/proc/self/ctl; env -i readlink {cluster.root}/proc/self
        uem cat proc/self/ctl; env -u UEM_JOB {sys.executable} -c {shlex.quote(raw)} $UEM_ADDR
        echo tag name=set5 > {cluster.root}/proc/self/ctl; ! uem wait name=set5; uem status self"""
    job = cluster.uem("submit", "sh", "-ec", script).stdout.strip()
    assert cluster.read(f"proc/{job}/stdout").split() == [job] * 4 + ["running"]
    assert not os.path.lexists(cluster.root / "proc/self")
    with pytest.raises(OSError, match="is in none") as refusal:
        cluster.read("proc/self/info")
    assert refusal.value.errno == errno.ENOENT


def test_ps_since_reaches_released_jobs(cluster):
    gone, running = named(cluster, "set6"), named(cluster, "set6").running()
    gone.end(5)
    cluster.write(f"proc/{gone.id}/ctl", "release\n")
    eventually(lambda: f'"{gone.id}"' in cluster.read("history"))

    def listed(*words):
        found = json.loads(cluster.uem("ps", "--json", "name=set6", *words).stdout)
        return [(it["id"], it["exit"]) for it in found]

    assert listed("--since", "7d") == [(gone.id, "5"), (running.id, "")]
    assert listed("--since", "7d", "state=failed") == [(gone.id, "5")]
    assert listed("--since", "0s") == [(running.id, "")]


def test_a_detached_map_needs_no_client(cluster):
    command = "map", "--detach", "--on", "cpus=2", "--name", "set7", "--colsep", ","
    job = cluster.uem(*command, "echo", "{#}", "{2}", input="a,x\nb,y\n").stdout.strip()
    cluster.uem("wait", "name=set7")
    assert cluster.uem("logs", "--task", "1", job).stdout == "2 y\n"
    assert "no lines" in cluster.uem(*command, "echo", input="", status=1).stderr
    assert "--keep-order" in cluster.uem(*command, "-k", "echo", input="", status=2).stderr
    assert cluster.ls("proc/query/name=set7").count(job) == 1


def test_attach_shares_a_full_jobs_node_directory_environment_and_cpus(cluster, tmp_path):
    probe = "echo $UEM_JOB $UEM_NODE $MARK $PWD $(grep Cpus_allowed_list /proc/self/status)"
    script = f"{probe}; exec sleep 600"
    words = "submit", "--on", "name=b,c/num=2/cpus=all", "sh", "-c", script
    job = cluster.uem(*words, cwd=tmp_path, env={"MARK": "theirs"}).stdout.strip()
    first, second = cluster.await_info(f"proc/{job}", state="running")["nodes"].split(",")
    inner = Gated(cluster, f"in={job}/num=2/cpus=all").running()
    wanted = [eventually(partial(cluster.read, f"proc/{job}/{it}/log/stdout")) for it in (0, 1)]
    assert cluster.uem("attach", job, input=probe, env={"MARK": "ours"}).stdout == wanted[0]
    assert cluster.uem("attach", "--node", second, job, "sh", "-c", probe).stdout == wanted[1]
    assert (
        "/dev/pts"
        in cluster.uem("attach", "--pty", job, "sh", "-c", "tty; exit 4", status=4).stdout
    )
    assert "does not run on a" in cluster.uem("attach", "--node=a", job, status=1).stderr
    with pytest.raises(OSError, match="use in="):
        cluster.read(f"cloud/beside={job}/cpus=2/clone")
    queued = cluster.start("exec sleep 600", on=f"beside={job}/name={first}", directory="queue")
    cluster.await_info(f"proc/{queued}", state="running", cpus=0)
    if os.geteuid() == 0:
        with acting_as("daemon"), pytest.raises(FileNotFoundError):
            cluster.read(f"cloud/beside={job}/clone")
    cluster.uem("kill", job)
    assert [cluster.wait(it) for it in (job, inner.id, queued)] == [143] * 3
    assert "is not running" in cluster.uem("attach", job, status=1).stderr
    cluster.uem("report", "--format", "csv", "-o", "-")


def test_an_array_and_its_elements_get_a_command_once(cluster):
    job = cluster.start(
        "tag name=set8", "array 0-1", "exec sleep 600", on="time=1h", directory="queue"
    )
    for index in 0, 1:
        cluster.await_info(f"proc/{job}/task/{index}", state="running")
    cluster.uem("set", "name=set8", "time=+1h")
    assert cluster.info(f"proc/{job}/task/1")["time"] == "7200"
    assert "is an array" in cluster.uem("attach", job, status=1).stderr
    cluster.uem("kill", "name=set8")
    cluster.uem("wait", "name=set8", status=None)
    assert cluster.info(f"proc/{job}")["state"] == "killed"


def test_a_shell_beside_a_script_has_its_allocation(cluster):
    job = cluster.uem("batch", "--on", "cpus=2", input="#!/bin/sh\nsleep 600\n").stdout.strip()
    cluster.await_info(f"proc/{job}", state="running")
    assert f"in={job}/" in cluster.uem("attach", job, "printenv", "UEM_ALLOCATION").stdout
