"""Placement policies, built in and a site's own."""

from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually

MODULES = {
    "last": "def place(request, cluster, now): return Proposal(cluster.nodes[::-1], 'backwards')",
    "picky": "def place(request, cluster, now): return Proposal([], 'none will do')",
    "raises": "def place(request, cluster, now): return 1 / 0",
    "hangs": "def place(request, cluster, now):\n    while True: pass",
    "broken": "def place(:",
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("policies")
    for name, source in MODULES.items():
        text = f"from uemfs.policies.placement import Proposal\n{source}\n"
        Path(directory, f"{name}.py").write_text(text)
    Path(directory, "idle.py").write_text("def decide(*_): pass")
    settings = {f"policy.modules.{it.stem}": str(it) for it in directory.iterdir()}
    nodes = [f"name={name} cpus=4" for name in "abc"]
    with Cluster(*nodes, settings=settings, mount=False) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _clear(cluster):
    yield
    cluster.write("policy/ctl", "place pack\n")
    cluster.clear()


def placed(cluster, count, on=""):
    jobs = [cluster.start(on=on, directory="cloud") for _ in range(count)]
    return "".join(cluster.info(f"proc/{job}")["nodes"] for job in jobs)


def test_pack_is_the_default(cluster):
    assert cluster.info("policy")["place"] == "pack"
    assert placed(cluster, 5) == "aaaab"


def test_ctl_switches_the_policy_at_once_and_a_term_for_one_job(cluster):
    cluster.write("policy/ctl", "place Spread\n", via="b")
    assert placed(cluster, 4) == "abca"
    assert placed(cluster, 1, on="policy=pack") == "a"
    assert placed(cluster, 1, on="policy=least-loaded") in "abc"


def test_a_sites_own_policy_decides_and_gives_its_reason(cluster):
    cluster.write("policy/ctl", "place last\n")
    info = cluster.info(f"proc/{cluster.start(on='num=2')}")
    assert (info["nodes"], info["placement"]) == ("c,b", "last: backwards")
    with pytest.raises(FileNotFoundError, match="picky: none will do"):
        cluster.start(on="policy=picky", directory="cloud")


def test_why_ends_with_the_reason_of_a_policy_that_declines(cluster):
    cluster.write("policy/ctl", "place picky\n")
    assert cluster.read("wait/why").splitlines()[-1] == (
        "free now: 3 nodes, and 1 is needed;"
        " the policy takes none of the free nodes (picky: none will do)"
    )
    assert cluster.read("wait/policy=last/why").endswith("1 is needed\n")


def test_a_queued_job_shows_the_reason_of_a_policy_that_declines(cluster):
    job = cluster.start("exec true", on="policy=picky", directory="queue")
    eventually(lambda: cluster.info(f"proc/{job}")["reason"], lambda it: "none will do" in it)


def test_a_queued_job_names_a_discipline_that_passes_it_over(cluster):
    cluster.write("policy/ctl", "discipline idle\n")
    job = cluster.start("exec true", directory="queue")
    ending = "under idle, its turn has not come"
    eventually(lambda: cluster.info(f"proc/{job}")["reason"], lambda it: it.endswith(ending))
    cluster.write("policy/ctl", "rollback\n")
    assert cluster.wait(job) == 0


def test_a_module_is_listed_under_its_own_kind(cluster):
    info = cluster.info("policy")
    assert set(info["placements"].split(",")) >= {*MODULES}
    assert set(info["disciplines"].split(",")) & {*MODULES} == {"broken"}  # which might be either


@pytest.mark.parametrize(("name", "fault"), [("raises", "ZeroDivision"), ("hangs", "not answer")])
def test_a_faulty_policy_is_set_aside_for_the_default(cluster, name, fault):
    cluster.write("policy/ctl", f"place {name}\n")
    assert placed(cluster, 2) == "aa"
    assert fault in cluster.info("policy")["set_aside"]


def test_a_policy_that_is_missing_or_cannot_load_is_refused(cluster):
    with pytest.raises(OSError, match="SyntaxError"):
        cluster.write("policy/ctl", "place broken\n")
    for directory in "cloud", "queue":
        with pytest.raises(OSError, match="no policy is named 'nope'; choose broken, "):
            cluster.start(on="policy=nope", directory=directory)
    assert cluster.info("policy")["place"] == "pack"


def test_an_allocation_is_divided_under_any_policy(cluster):
    outer = cluster.start(on="num=2/cpus=2")
    assert placed(cluster, 3, on=f"in={outer}/policy=last") == "bba"
    assert cluster.info("nodes/b")["cpus_free"] == "2"
    with pytest.raises(FileNotFoundError, match="cpus=3 is short"):
        cluster.ls(f"cloud/in={outer}/cpus=3")
    with pytest.raises(FileNotFoundError, match="too few nodes are free"):
        cluster.start(on=f"in={outer}/cpus=2", directory="cloud")


def test_built_in_policies_see_the_allocation_and_not_the_node(cluster):
    cluster.start(on="name=a/cpus=2")
    outer = cluster.start(on="name=a,b/num=2/cpus=2")
    assert placed(cluster, 4, on=f"in={outer}/policy=spread") == "abab"


def test_jobs_inside_an_allocation_end_with_it(cluster):
    outer = cluster.start(on="name=a")
    running = cluster.start("exec sleep 600", on=f"in={outer}", via="c")
    waiting = cluster.start("exec true", on=f"in={outer}", directory="queue")
    cluster.write(f"proc/{outer}/ctl", "kill\n")
    assert cluster.wait(outer) == 143
    assert cluster.info("nodes/a")["cpus_free"] == "4"
    for job in running, waiting:
        assert cluster.wait(job) == 143
        assert outer in cluster.info(f"proc/{job}")["reason"]
