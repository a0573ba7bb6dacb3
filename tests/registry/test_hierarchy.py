"""Registries above registries, and what happens when one goes."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually
from uemfs.client.session import Session

SERVERS = "root", "rack1", "rack2", "a", "b", "c", "d"
RACKS = {"a": "rack1", "b": "rack1", "c": "rack2", "d": "rack2"}


@pytest.fixture(scope="module")
def cluster():
    nodes = [f"name={name} rack={rack} cpus=2" for name, rack in RACKS.items()]
    with Cluster(*nodes, racks=2, mount=False) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _settle(cluster):
    yield
    for rack in "rack1", "rack2":
        cluster.await_info(f"nodes/{rack}", parent="root", state="up")
    for node, rack in RACKS.items():
        cluster.await_info(f"nodes/{node}", parent=rack, state="up")
    cluster.clear()


def nodes_of(cluster, job, via="root"):
    return cluster.info(f"proc/{job}", via)["nodes"]


def test_the_lowest_registry_that_can_serve_a_job_places_it(cluster):
    jobs = [cluster.start(on="cpus=all", via="d", directory="cloud") for _ in range(3)]
    assert [nodes_of(cluster, job) for job in jobs] == ["c", "d", "a"]
    assert all(job.startswith("root.") for job in jobs)


def test_a_servers_own_clone_stays_on_or_beneath_it(cluster):
    assert nodes_of(cluster, cluster.read("clone", via="b").strip()) == "b"
    assert nodes_of(cluster, cluster.read("nodes/rack2/clone", via="a").strip()) == "c"
    cluster.start(on="rack=rack2/num=2/cpus=1")
    cluster.start(on="name=d")
    with pytest.raises(FileNotFoundError, match="too few"):
        cluster.read("clone", via="rack2")


def test_nodes_and_jobs_are_the_same_place_on_every_server(cluster):
    job = cluster.start("sh echo $UEM_NODE", on="num=4", via="a")
    cluster.wait(job)
    for via in SERVERS:
        assert cluster.read(f"proc/{job}/stdout", via) == "a\nb\nc\nd\n"
        assert cluster.ls("nodes", via) == ["a", "b", "c", "d"]
        assert cluster.info("nodes/c", via)["rack"] == "rack2"
        assert job in cluster.ls("proc", via)
        assert {"c", "d"} < set(cluster.ls("views/phys/root/rack2", via))


def test_each_level_has_its_own_policy(cluster):
    cluster.write("nodes/rack2/policy/ctl", "place spread\n")
    try:
        at = {via: [cluster.start(via=via, directory="cloud") for _ in "12"] for via in "ac"}
        assert [nodes_of(cluster, job) for job in at["a"] + at["c"]] == ["a", "a", "c", "d"]
        assert cluster.info("policy")["place"] == "pack"
    finally:
        cluster.write("policy/ctl", "place pack\n", via="rack2")


def test_a_waiting_job_gets_a_node_that_comes_free_in_another_rack(cluster):
    cluster.start(on="rack=rack1/num=2/cpus=all")
    others = cluster.start(on="rack=rack2/num=2/cpus=all")
    job = cluster.start("exec true", via="a", directory="queue")
    cluster.await_info(f"proc/{job}", state="queued")
    cluster.write(f"proc/{others}/ctl", "release\n")
    assert cluster.wait(job) == 0


def test_racing_clients_never_share_a_cpu_and_never_deadlock(cluster):
    held, lock = Counter(), threading.Lock()

    def hold_briefly(seed):
        chance = random.Random(seed)
        with cluster.connect(chance.choice(SERVERS)) as api:
            for _ in range(3):
                cpus = chance.randint(1, 2)
                with api.allocate(f"num={chance.randint(1, 4)}/cpus={cpus}") as job:
                    share = Counter(dict.fromkeys(job.info()["nodes"].split(","), cpus))
                    with lock:
                        held.update(share)
                        assert max(held.values()) <= 2
                    job.info()  # a round trip, during which others may be placed
                    with lock:
                        held.subtract(share)

    with ThreadPoolExecutor(50) as pool:
        list(pool.map(hold_briefly, range(50)))
    cluster.await_idle()
    assert cluster.read("cloud/jobs") == ""


def test_a_silent_node_shows_as_down_and_hangs_no_listing(cluster):
    pid = int(cluster.info("nodes/d")["pid"])
    os.kill(pid, signal.SIGSTOP)
    try:
        assert cluster.ls("nodes/d") == ["ctl", "info", "status"]
        eventually(lambda: "d down\n" in cluster.read("proc/query/os=linux/status"))
        assert "d" not in cluster.ls("cloud") and cluster.ls("cloud/name=d")
    finally:
        os.kill(pid, signal.SIGCONT)


def test_the_sizes_of_many_logs_wait_for_a_dead_node_only_once(cluster):
    job = cluster.start("exec echo kept", on="name=d")
    cluster.wait(job)
    cluster.kill("d")
    with closing(Session(str(cluster.socket("root")))) as session:
        refusals = []

        def twenty_are_refused():  # at 5 s each, they would outlast the wait
            with pytest.raises(OSError, match="d cannot be reached") as refusal:
                session.stat(f"proc/{job}/log/stdout")
            refusals.append(refusal)
            return len(refusals) == 20

        eventually(twenty_are_refused)
        cluster.restart("d")
        assert eventually(lambda: cluster.read(f"proc/{job}/log/stdout")) == "kept\n"
        assert session.stat(f"proc/{job}/log/stdout")[1] == 5


def test_the_children_of_a_dead_registry_move_up_and_come_back(cluster):
    job = cluster.start("exec cat", on="name=a")
    cluster.kill("rack1")
    cluster.await_info("nodes/a", parent="root", state="up")
    cluster.write(f"proc/{job}/stdin", "still here")
    assert cluster.read(f"proc/{job}/stdout") == "still here"
    cluster.restart("rack1")


def test_without_the_root_racks_run_their_jobs_and_become_peers(cluster):
    cluster.kill("root")
    try:
        assert cluster.wait(cluster.start("exec true", on="num=2", via="a"), via="a") == 0
        across = cluster.start("sh echo $UEM_NODE", on="num=4", via="c")
        assert cluster.wait(across, via="a") == 0
        assert sorted(cluster.read(f"proc/{across}/stdout", via="b").split()) == list("abcd")
        assert nodes_of(cluster, cluster.start(via="rack2"), via="c") == "c"
    finally:
        cluster.restart("root")


def test_forget_gives_up_a_dead_node_and_its_jobs(cluster):
    job = cluster.start("exec sleep 600", on="name=b", via="c")
    with pytest.raises(OSError, match="b is up"):
        cluster.write("ctl", "forget b\n")
    cluster.kill("b")
    try:
        cluster.await_info("nodes/b", state="down")
        cluster.write("ctl", "forget b\n", via="rack2")
        assert cluster.wait(job) == 255
        assert cluster.ls("nodes") == ["a", "c", "d"]
    finally:
        cluster.restart("b")
