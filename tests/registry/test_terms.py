"""Query paths, on real nodes."""

import errno
import threading

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually

FILES = {"clone", "ctl", "info", "jobs", "status", "why"}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(
        "name=gpu1 os=mos lwkcpus=12 cpus=8 mem=8G gpus=2 nets=ib,eth path=/a/b counter:licence=1",
        "name=gpu2 os=MOS lwkcpus=8 cpus=4 mem=4G gpus=1 fast",
        "name=plain cpus=2 mem=2G nets=eth",
    ) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _clear(cluster):
    yield
    cluster.clear()


def matches(cluster, path):
    return " ".join(name for name in cluster.ls(path) if name not in FILES)


@pytest.mark.parametrize(
    ("terms", "nodes"),
    [
        ("OS=mos", "gpu1 gpu2"),
        ("os!=mos", "plain"),
        ("lwkcpus!=12", "gpu2 plain"),
        ("lwkcpus=8,12", "gpu1 gpu2"),
        ("lwkcpus=12.0", "gpu1"),
        ("lwkcpus=9..", "gpu1"),
        ("lwkcpus=..8", "gpu2"),
        ("nets=eth", "gpu1 plain"),
        ("fast", "gpu2"),
        ("ib", "gpu1"),
        ("name~^GPU[0-9]", "gpu1 gpu2"),
        ("path=%2Fa%2Fb", "gpu1"),
        ("cpus=4", "gpu1 gpu2"),
        ("mem=4096m", "gpu1 gpu2"),
        ("mem=4GiB/gpus=2", "gpu1"),
        ("gpus=2/mem=4g", "gpu1"),
        ("licence=1", "gpu1"),
    ],
)
def test_a_term_selects_the_same_nodes_everywhere(cluster, terms, nodes):
    for directory in "cloud", "wait", "queue", "proc/query/kind=node":
        assert matches(cluster, f"{directory}/{terms}") == nodes


@pytest.mark.parametrize(
    ("term", "cause"),
    [
        ("time=10", "ambiguous"),
        ("num=0", "at least 1"),
        ("cpus>4", "write a range"),
        ("mem=lots", "not a size"),
        ("mem=512", "give a unit"),
        ("load=2..1", "range is empty"),
        ("name~(", "no regular expression"),
        ("os=", "a value must follow"),
        ("in=7", "not a job id"),
    ],
)
def test_a_malformed_term_is_explained(cluster, term, cause):
    with pytest.raises(OSError, match=cause) as refusal:
        cluster.ls(f"wait/{term}")
    assert refusal.value.errno == errno.EINVAL


def test_an_impossible_query_names_the_term_that_is_short(cluster):
    with pytest.raises(FileNotFoundError, match="gpus=2 is short: it leaves 1 of 2 nodes, and 2"):
        cluster.ls("cloud/os=mos/num=2/gpus=2")
    with pytest.raises(FileNotFoundError, match="num=4 is short"):
        cluster.ls("cloud/num=4")
    why = cluster.read("queue/os=mos/num=2/gpus=2/why")
    assert "os=mos rules out 1 of 3 nodes\n" in why and "gpus=2 rules out 2 of 3 nodes\n" in why


@pytest.mark.parametrize(
    ("terms", "remark"),
    [
        ("GPU=1", "(no node has a tag 'gpu'; did you mean gpus=?);"),
        ("nodes=2", "(no node has a tag 'nodes'; did you mean num=?);"),
        ("cpus-per-task=2", "did you mean cpus=?);"),
        ("partition=debug", "did you mean queue=?);"),
        ("gres=gpu:1", "did you mean gpus=?);"),
        ("exclusive", "did you mean cpus=all?);"),
        ("zzz=1", "(no node has a tag 'zzz');"),
        ("in=root.999", "(root.999 must be a job of yours that holds those nodes now);"),
        ("os=plan9", "and 1 is needed;"),
    ],
)
def test_a_term_that_is_likely_a_slip_is_called_one(cluster, terms, remark):
    with pytest.raises(FileNotFoundError) as refusal:
        cluster.ls(f"cloud/{terms}")
    assert remark in str(refusal.value)


def test_a_full_cloud_directory_stays_and_refuses_its_clone(cluster):
    job = cluster.start(on="licence=1/gpus=1/mem=1G", directory="cloud")
    assert matches(cluster, "cloud/licence=1") == ""
    assert cluster.read("cloud/licence=1/jobs").split()[::2] == [job, "gpu1", str(1 << 30)]
    with pytest.raises(FileNotFoundError, match="1 short of free licence"):
        cluster.read("cloud/licence=1/clone")
    assert cluster.info("cloud/licence=1/gpu1")["licence_free"] == "0"
    assert cluster.info(f"cloud/licence=1/{job}")["licence"] == "1"


def test_a_group_is_all_or_none(cluster):
    cluster.start(on="name=plain/cpus=all")
    with pytest.raises(FileNotFoundError):
        cluster.read("cloud/num=3/clone")
    assert matches(cluster, "proc/query/kind=node/cpus_free=4..") == "gpu1 gpu2"


def test_gpus_are_handed_out_by_id(cluster):
    show = "sh echo [$CUDA_VISIBLE_DEVICES]; cat"
    jobs = [cluster.start(show, on=f"name=gpu1/gpus={count}") for count in (1, 1, 0)]
    seen = [eventually(lambda job=job: cluster.read(f"proc/{job}/log/stdout")) for job in jobs]
    assert len(set(seen)) == 3 and seen[2] == "[]\n"


def test_prefer_orders_the_nodes_and_rules_none_out(cluster):
    first = cluster.start(on="prefer:lwkcpus=12/cpus=all")
    second = cluster.start(on="prefer:lwkcpus=12/prefer:fast/cpus=all")
    assert [cluster.info(f"proc/{job}")["nodes"] for job in (first, second)] == ["gpu1", "gpu2"]


def test_the_oldest_request_that_fits_goes_first(cluster):
    running = cluster.start("exec cat", on="name=plain/cpus=all")
    never = cluster.start("exec true", on="os=plan9", directory="queue")
    queued = [cluster.start("exec true", on="name=plain/cpus=2", directory="queue") for _ in "abc"]
    reason = eventually(lambda: cluster.info(f"proc/{never}")["reason"], lambda it: "short" in it)
    assert "os=plan9 is short" in reason
    assert cluster.info(f"proc/{queued[0]}")["state"] == "queued"
    cluster.write(f"proc/{running}/ctl", "eof\n")
    assert list(map(cluster.wait, queued)) == [0, 0, 0]
    starts = [float(cluster.info(f"proc/{job}")["started"]) for job in queued]
    assert starts == sorted(starts)


def test_a_waiting_clone_gets_a_node_that_comes_to_fit(cluster):
    got = []
    waiter = threading.Thread(target=lambda: got.append(cluster.start(on="colour=red")))
    waiter.start()
    cluster.await_blocked("colour=red/clone")
    cluster.write("nodes/plain/ctl", "tag colour=red\n")
    waiter.join()
    cluster.write("nodes/plain/ctl", "untag colour\n")
    assert cluster.info(f"proc/{got[0]}")["nodes"] == "plain"


def test_looking_around_ends_and_allocates_nothing(cluster):
    before = cluster.ls("proc")
    found = cluster.sh("ls -lR . >/dev/null; find . >/dev/null; grep -rli os=mos nodes")
    assert found.split() == ["nodes/gpu1/info", "nodes/gpu2/info"]
    assert cluster.ls("proc") == before


def test_a_query_directory_speaks_for_all_its_matches(cluster):
    cluster.sh("echo tag batch=7 > proc/query/kind=node/os=mos/ctl")
    lines = cluster.read("proc/query/batch=7/info").splitlines()
    assert {"gpu1 lwkcpus=12", "gpu2 lwkcpus=8"} <= set(lines)
    cluster.write("cloud/batch=7/ctl", "untag batch\n")
    with pytest.raises(FileNotFoundError):
        cluster.ls("proc/query/batch=7")
    with pytest.raises(OSError, match="write it to clone"):
        cluster.write("cloud/ctl", "exec true\n")
    for place, verb in ("proc/query/lwkcpus=8", "kill"), ("wait/os=plan9", "drain"):
        with pytest.raises(FileNotFoundError, match="reached nothing"):
            cluster.write(f"{place}/ctl", f"{verb}\n")


def test_the_examples_of_searching(cluster):
    assert {"gpu1", "gpu2"} <= set(cluster.sh("ls proc/query/x86/gpus=1/mem=4G").split())
    jobs = [cluster.start("exec sleep 600", via=via) for via in ("root", "gpu2")]
    cluster.sh("USER=$(id -un); echo kill > proc/query/user=$USER/ctl")
    assert list(map(cluster.wait, jobs)) == [143, 143]
    assert set(jobs) <= set(cluster.ls("proc/query/state=killed/exit=128.."))
    with pytest.raises(FileNotFoundError):
        cluster.ls(f"proc/query/state=killed/kind=job/exit=0/{jobs[0]}")
