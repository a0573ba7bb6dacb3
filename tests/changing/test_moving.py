"""Jobs that gain, lose and change nodes while they run."""

import asyncio
import errno
import json
import sys
from collections import Counter
from unittest import mock

import pytest

from harness.cluster import SharedCluster
from harness.gates import Gated
from harness.waiting import eventually
from tests.tasks.lists import gate, results
from uemfs.jobs.elastic import request
from uemfs.model.events import Placed
from uemfs.peer.messages.node import Kill

# It counts to the number in the file `goal`, and on USR1 saves once the file `save` exists.
COUNTER = """
import os, pathlib, signal, sys, time
saved, goal, warnings = pathlib.Path("saved"), pathlib.Path("goal"), []
signal.signal(signal.SIGUSR1, lambda *_: warnings.append(1))
count = int(saved.read_text()) if saved.exists() else 0
while count < 30:
    if warnings:
        pathlib.Path("warned").touch()
        while not os.path.exists("save"):
            time.sleep(0.01)
        saved.write_text(str(count))
        sys.exit(len(warnings) - 1)
    if count < int(goal.read_text() or 0):
        count += 1
        print(count, os.environ["UEM_NODE"], flush=True)
    time.sleep(0.005)
"""


@pytest.fixture(scope="module")
def cluster():
    with SharedCluster("name=a cpus=1", "name=b cpus=1", "name=c cpus=1", mount=False) as cluster:
        yield cluster


def tell(cluster, job, line):
    cluster.write(f"proc/{job}/ctl", f"{line}\n")


def nodes_of(cluster, job):
    return sorted(cluster.info(f"proc/{job}")["nodes"].split(","))


def await_size(cluster, job, num):
    cluster.await_info(f"proc/{job}", num=num)
    return nodes_of(cluster, job)


def add_tasks(cluster, job, commands):
    cluster.write(f"proc/{job}/tasks", "".join(f"{it}\n" for it in commands), append=True)


def history_of(cluster, job):
    lines = map(json.loads, cluster.read("history").splitlines())
    return next((it for it in lines if it["id"] == job), None)


def crash_home(cluster):
    cluster.restart("root")
    for node in "abc":
        eventually(lambda node=node: node in cluster.ls("nodes"))
        cluster.await_info(f"nodes/{node}", state="up")


def test_a_list_grows_shrinks_and_regains_a_node_across_crashes_and_runs_each_task_once(
    cluster, tmp_path
):
    def stage(name):
        """Each node blocks on a task, with more sent ahead."""
        commands = [f"echo {name}{it} >> {log}; {gate(tmp_path / name)}" for it in range(40)]
        add_tasks(cluster, job, commands)

    def await_running(count):
        cluster.await_info(f"proc/{job}", tasks_running=count)

    log, job = tmp_path / "log", cluster.start(on="time=1h")
    stage("x")
    tell(cluster, job, "set num=3")
    crash_home(cluster)
    assert await_size(cluster, job, 3) == ["a", "b", "c"]
    await_running(3)
    eventually(lambda: log.read_text().count("x") == 3)  # a task that is only sent can be recalled
    tell(cluster, job, "set num=-1 time=2h")
    crash_home(cluster)
    assert cluster.info(f"proc/{job}")["num"] == "3"  # its running task is not interrupted
    (tmp_path / "x").touch()
    await_size(cluster, job, 2)
    stage("y")
    tell(cluster, job, "set num=3")
    await_size(cluster, job, 3)
    eventually(lambda: log.read_text().count("y") == 3)
    (tmp_path / "y").touch()
    tell(cluster, job, "eof")
    assert cluster.wait(job) == 0
    assert Counter(log.read_text().split()) == {f"{x}{n}": 1 for x in "xy" for n in range(40)}
    assert len({it.node for task, it in results(cluster, job).items() if task >= 40}) == 3
    assert (nodes_of(cluster, job), cluster.info(f"proc/{job}")["attempt"]) == (list("abc"), "1")

    held, node_s = {}, 0
    for event in map(json.loads, cluster.read(f"proc/{job}/events").splitlines()):
        if event["event"] in ("started", "added"):
            held[len(held)] = event["time"]
        elif event["event"] == "exited":
            node_s += event["time"] - held[event["rank"]]
    line = eventually(lambda: history_of(cluster, job))
    assert line["num"] == 3 > line["mean_num"]
    assert line["mean_num"] == pytest.approx(node_s / (line["ended"] - line["started"]), abs=0.05)


def test_a_range_grows_behind_the_jobs_that_wait_and_frees_its_idle_nodes(cluster, tmp_path):
    busy = [Gated(cluster, f"name={it}").running() for it in "bc"]
    wide = cluster.start(f"sh {gate(tmp_path / 'wide')}", on="num=2/name=b,c", directory="queue")
    eventually(lambda: "estimated_start" in cluster.info(f"proc/{wide}"))
    job = cluster.start(on="num=1..8")
    add_tasks(cluster, job, [gate(tmp_path / "go")] * 6)
    cluster.await_info(f"proc/{job}", tasks_running=1)
    cluster.await_info("policy", waiting=2)
    busy[0].end()  # b is now free, but held
    cluster.await_info("nodes/b", cpus_free=1)
    busy[1].end()
    cluster.await_info(f"proc/{wide}", state="running")
    assert nodes_of(cluster, job) == ["a"]
    (tmp_path / "wide").touch()
    await_size(cluster, job, 3)
    (tmp_path / "go").touch()
    await_size(cluster, job, 1)
    tell(cluster, job, "eof")
    assert cluster.wait(job) == 0


def test_an_allocation_gives_a_node_back_when_the_jobs_inside_it_have_ended(cluster):
    outer = cluster.start(on="num=1..2", directory="cloud")
    await_size(cluster, outer, 2)
    tell(cluster, outer, "set num=3")
    await_size(cluster, outer, 3)
    inner = {it: Gated(cluster, f"in={outer}/name={it}").running() for it in "abc"}
    tell(cluster, outer, "set num=2")
    (gone,) = set("abc") - set(await_size(cluster, outer, 2))
    assert cluster.info(f"nodes/{gone}")["cpus_free"] == "0"
    inner.pop(gone).end()
    cluster.await_info(f"nodes/{gone}", cpus_free=1)
    for job in inner.values():
        job.end()
    with pytest.raises(OSError, match="a command keeps its nodes"):
        tell(cluster, outer, "exec true")
    with pytest.raises(OSError, match="num=4 is short"):
        tell(cluster, outer, "set num=4")


def test_a_counting_program_moves_twice_across_crashes_and_uses_no_retry(cluster, tmp_path):
    def count_to(goal):
        (tmp_path / "goal").write_text(str(goal))
        eventually(lambda: cluster.read(f"proc/{job}/log/stdout").count("\n") == goal)

    (tmp_path / "count.py").write_text(COUNTER)
    (tmp_path / "goal").write_text("0")
    others = [Gated(cluster, f"name={it}").running() for it in "bc"]
    job = cluster.start(f"dir {tmp_path}", "warn USR1@1m", f"exec {sys.executable} count.py")
    count_to(10)
    with pytest.raises(OSError, match="a value must follow"):
        tell(cluster, job, "migrate name=")
    tell(cluster, job, "migrate name=b")
    crash_home(cluster)
    others[1].end()
    assert "once there is room" in cluster.info(f"proc/{job}")["reason"]
    assert not (tmp_path / "warned").exists()
    others[0].end()
    eventually((tmp_path / "warned").exists)
    cluster.await_info("nodes/b", cpus_free=0)
    cluster.kill("root")
    (tmp_path / "save").touch()
    eventually((tmp_path / "saved").exists)
    crash_home(cluster)
    cluster.await_info(f"proc/{job}", state="running", nodes="b")
    with cluster.connect() as api:
        followed = api.stream(f"proc/{job}/stdout")
        printed = next(followed)
        count_to(20)
        try:
            api.drain("a")
            cluster.uem("drain", "--move", "--reason=new disk", "b")
            cluster.await_info(f"proc/{job}", state="running", nodes="c")
            assert cluster.info("nodes/b")["reason"] == "new disk"
        finally:
            cluster.write("proc/query/kind=node/ctl", "resume\n")
        count_to(30)
        printed += b"".join(followed)
    assert printed.decode().splitlines() == [f"{n + 1} {'abc'[n // 10]}" for n in range(30)]
    assert (cluster.wait(job), cluster.info(f"proc/{job}")["attempt"]) == (0, "3")
    events = map(json.loads, cluster.read(f"proc/{job}/events").splitlines())
    assert [it["exit"] for it in events if it["event"] == "exited"] == [0] * 3  # one warning each


def test_a_program_that_ignores_its_warning_is_ended_and_moved(cluster, tmp_path):
    script = f'trap "" USR1; touch {tmp_path}/ready; exec sleep 600'
    job = cluster.start("warn USR1@200ms", f"sh {script}", on="name=a")
    eventually((tmp_path / "ready").exists)
    tell(cluster, job, "migrate name=b")
    cluster.await_info(f"proc/{job}", state="running", nodes="b")


def test_a_reservation_that_moves_keeps_its_time_limit(cluster):
    """Its window is refused if booking it takes over a second, and is then asked for again."""
    terms = "name=a/begin=now/deadline=+1h"
    job = eventually(lambda: cluster.start(on=terms, directory="queue"))
    tell(cluster, job, "warn USR1@1m\nexec sleep 600")
    cluster.await_info(f"proc/{job}", state="running")
    tell(cluster, job, "migrate name=b")
    assert cluster.await_info(f"proc/{job}", state="running", nodes="b")["time"] == "3600"


def test_a_group_with_an_ended_member_stays_so_that_it_is_not_run_twice(cluster):
    job = cluster.start("warn USR1@1m", "sh exec sleep $((UEM_RANK * 600))", on="num=2")
    cluster.await_info(f"proc/{job}/0", state="done")
    with pytest.raises(OSError, match="member 0 has ended"):
        tell(cluster, job, "migrate")


def test_a_list_moves_between_tasks(cluster, tmp_path):
    first, *others = (f"echo {it} >> {tmp_path}/log" for it in range(10))
    job = cluster.start(on="name=a")
    add_tasks(cluster, job, [f"{first}; {gate(tmp_path / 'go')}", *others])
    eventually((tmp_path / "log").exists)
    cluster.uem("migrate", job, "--to", "name=c")
    cluster.await_info(f"proc/{job}", tasks_done=9)  # with the one that a had been sent ahead
    (tmp_path / "go").touch()
    cluster.await_info(f"proc/{job}", nodes="c", tasks_done=10)
    tell(cluster, job, "eof")
    assert cluster.wait(job) == 0
    assert [it.node for it in results(cluster, job).values()] == ["a"] + ["c"] * 9
    assert sorted((tmp_path / "log").read_text().split()) == list("0123456789")


def test_what_cannot_move_or_grow_is_refused_and_runs_on(cluster):
    plain, warned = Gated(cluster, "name=a").running(), Gated(cluster, "name=b", "warn USR1@1m")
    warned.running()
    for job, line, why in [
        (plain, "migrate", "no `warn` signal"),
        (plain, "set num=2", "a command keeps its nodes"),
        (warned, "migrate", "no other nodes could serve it"),
        (warned, "migrate name=c time=1h", "change time with `set`"),
        (warned, "set num=3..2", "the range is empty"),
    ]:
        with pytest.raises(OSError, match=why):
            tell(cluster, job.id, line)
    tell(cluster, warned.id, "migrate name=a")
    tell(cluster, warned.id, "migrate off")
    assert warned.info["reason"] == ""
    plain.end()
    warned.end()
    assert warned.info["attempt"] == "1"


def test_a_command_passes_over_a_node_that_could_not_start_it(monkeypatch):
    """The registry and the nodes are stand-ins, and `old` answers as release 0.1.0 does."""
    killed = []

    async def ask(job, may_wait, terms, age_s):
        return Placed(ticket=None, nodes=("new" if "name!=old" in terms else "old",), amounts={})

    async def scatter(nodes, message, caller):
        killed.extend(nodes if isinstance(message, Kill) else ())
        return {it: it == "new" or OSError(errno.EOPNOTSUPP, "upgrade it") for it in nodes}

    job = mock.Mock(**{"state.is_list": False, "context.mesh.scatter": scatter})
    monkeypatch.setattr(request, "ask", ask)
    placed = asyncio.run(request.NodeRequest(job)._ask(request.Wish(("cpus=1",))))
    assert (placed.nodes, killed) == (("new",), ["old"])
