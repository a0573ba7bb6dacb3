"""Task lists at a home that is short of descriptors."""

import errno
import resource
from contextlib import ExitStack

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually
from tests.tasks.lists import begin, gate, statuses
from uemfs.jobs.tasks.connections import MAX_CLOSING, MAX_OPEN_IDLE
from uemfs.jobs.tasks.ledger import TaskLedger
from uemfs.jobs.tasks.state import ListDamaged
from uemfs.jobs.tasks.store import TaskStore


@pytest.fixture(scope="module")
def cluster():
    with Cluster("name=a cpus=1", mount=False) as cluster:
        yield cluster


def open_lists(cluster):
    files = cluster.daemons()["root"].open_files()
    return [it.path for it in files if "/tasks/" in it.path and it.path.endswith(".db")]


def test_waiting_and_ended_lists_hold_no_descriptors(cluster):
    blocker = cluster.start("exec sleep 600")
    jobs = [begin(cluster, ["true"], on="", directory="queue") for _ in range(3 * MAX_OPEN_IDLE)]
    assert len(open_lists(cluster)) <= MAX_OPEN_IDLE + MAX_CLOSING
    cluster.restart("root")
    assert len(open_lists(cluster)) <= MAX_OPEN_IDLE
    assert {cluster.info(f"proc/{it}")["tasks_waiting"] for it in jobs} == {"1"}
    cluster.await_info("nodes/a", state="up")
    cluster.write(f"proc/{blocker}/ctl", "kill\n")
    assert {cluster.wait(it) for it in jobs} == {0}
    eventually(lambda: not open_lists(cluster))


def test_a_list_whose_turn_comes_with_no_descriptor_free_waits(cluster, tmp_path):
    cluster.start(f"sh {gate(tmp_path / 'go')}")
    job = begin(cluster, ["true"] * 3, on="", directory="queue")
    eventually(lambda: not open_lists(cluster))
    home = cluster.daemons()["root"]
    limits = home.rlimit(resource.RLIMIT_NOFILE)
    home.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        (tmp_path / "go").touch()
        eventually(lambda: cluster.log("root"), lambda log: f"{job}.db: Too many open files" in log)
    finally:
        home.rlimit(resource.RLIMIT_NOFILE, limits)
    assert (cluster.wait(job), statuses(cluster, job)) == (0, [0] * 3)


def test_only_damage_is_taken_for_damage(tmp_path):
    (tmp_path / "damaged.db").write_bytes(b"x" * 4096)
    with pytest.raises(ListDamaged):
        TaskLedger(TaskStore(tmp_path / "damaged.db"))

    ledger = TaskLedger(TaskStore(tmp_path / "sound.db"))
    ledger.close()
    with ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        with pytest.raises(OSError) as refusal:
            ledger.append(b"lost\n")
    assert (type(refusal.value), refusal.value.errno) == (OSError, errno.EMFILE)
    ledger.append(b"kept\n")
    assert (ledger.progress.total, ledger.command(0)) == (1, b"kept")
    ledger.close()
