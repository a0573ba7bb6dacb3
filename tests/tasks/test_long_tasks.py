"""Lists whose last tasks run long: reading those tasks' output, and freeing the other nodes."""

import pytest

from harness.cluster import SharedCluster
from harness.waiting import eventually
from tests.tasks.lists import begin, gate, statuses

ALL = "num=3/cpus=1"


@pytest.fixture(scope="module")
def cluster():
    """The GPUs are only declared: these tests see the variables, and no device."""
    nodes = "name=a cpus=4 gpus=4", "name=b cpus=1", "name=c cpus=1"
    with SharedCluster(*nodes, mount=False) as cluster:
        yield cluster


def busy_nodes(cluster):
    with cluster.connect() as api:
        return sorted(it["name"] for it in api.nodes() if it["cpus_free"] != it["cpus"])


def test_output_is_read_and_nodes_are_freed_while_a_task_runs_across_a_crash(cluster, tmp_path):
    slow = f"echo early; echo warning >&2; {gate(tmp_path / 'go')}; echo late"
    job = begin(cluster, [slow, "echo one", "echo two", "echo three"], on=ALL)
    with cluster.connect() as api:
        stream = api.stream(f"proc/{job}/task/0/stdout")
        assert next(stream) == b"early\n"
        eventually(lambda: cluster.read(f"proc/{job}/task/0/log/stderr") == "warning\n")
        busy = cluster.info(f"proc/{job}/task/0")["nodes"]
        eventually(lambda: busy_nodes(cluster) == [busy])
        cluster.restart("root")
        (tmp_path / "go").touch()
        for node in "abc":
            cluster.await_info(f"nodes/{node}", state="up")
        assert b"".join(stream) == b"late\n"
    assert (cluster.wait(job), statuses(cluster, job)) == (0, [0] * 4)
    cluster.await_idle()
    assert cluster.read(f"proc/{job}/task/0/log/stdout") == "early\nlate\n"
    printed = cluster.read(f"proc/{job}/stdout").split()
    assert sorted(printed) == ["early", "late", "one", "three", "two"]
    eventually(lambda: not list(cluster.dir.glob("*/**/*.task.*")))


def test_under_retry_a_second_node_stays_for_the_tasks_of_a_lost_one(cluster, tmp_path):
    job = cluster.start("retry 1", on=ALL)
    cluster.write(f"proc/{job}/tasks", gate(tmp_path / "go") + "\n", append=True)
    busy = cluster.await_info(f"proc/{job}/task/0", state="running")["nodes"]
    eventually(lambda: busy_nodes(cluster) == ["a", "b", "c"])
    cluster.write(f"proc/{job}/ctl", "set num=1..3\n")
    kept = eventually(lambda: busy_nodes(cluster), lambda names: len(names) == 2)
    cluster.kill(busy)
    try:
        kept.remove(busy)
        cluster.await_info(f"nodes/{busy}", state="down")
        cluster.write("ctl", f"forget {busy}\n")
        cluster.await_info(f"proc/{job}/task/0", state="running", nodes=kept[0])
    finally:
        (tmp_path / "go").touch()
        cluster.restart(busy)
    eventually(lambda: busy in cluster.ls("nodes"))
    cluster.write(f"proc/{job}/ctl", "eof\n")
    assert (cluster.wait(job), cluster.info(f"proc/{job}")["attempt"]) == (0, "1")


@pytest.mark.parametrize(
    ("gpus", "slots", "wanted"),
    [(2, 2, "0 1"), (4, 2, "0,1 2,3"), (3, 2, "0 1,2"), (2, 4, "0 1 0 1"), (0, 2, "none none")],
)
def test_slots_divide_the_gpus(cluster, tmp_path, gpus, slots, wanted):
    all_began = f"until [ $(ls {tmp_path} | wc -l) = {slots} ]; do sleep 0.02; done"
    task = (
        f"touch {tmp_path}/$UEM_SLOT; {all_began}; echo $UEM_SLOT ${{CUDA_VISIBLE_DEVICES:-none}}"
    )
    job = begin(cluster, [task] * slots, on=f"name=a/cpus={slots}/gpus={gpus}")
    lines = sorted(cluster.read(f"proc/{job}/stdout").splitlines())
    assert [line.split()[1] for line in lines] == wanted.split()
