"""The demo, and the example of a placement policy."""

import runpy
import sys
from pathlib import Path

import uemfs
from harness.cluster import Cluster, finish
from harness.needs import need_fuse

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_wordcount(cluster, tmp_path):
    need_fuse()
    sources = tmp_path / "some $ources"
    (sources / "deep").mkdir(parents=True)
    for name, words in {"a b.py": 1, "new\nline.py": 20, "deep/c.py": 300, "d.txt": 4000}.items():
        (sources / name).write_text(" ".join(["word"] * words))
    lines = finish(cluster.spawn(EXAMPLES / "wordcount.sh", sources)).stdout.splitlines()
    shares = [line.split() for line in lines if " words on " in line]
    assert sorted(share[-1] for share in shares) == ["a", "b"]
    assert sum(int(share[0]) for share in shares) == 321
    assert lines[-1] == "321 words in all, and wc agrees."


def test_price_places_jobs_on_the_cheapest_free_node():
    nodes = ("name=a price=ask", "name=b price=900", "name=c price=0.40", "name=d")
    settings = {"policy.place": "price", "policy.modules.price": EXAMPLES / "price.py"}
    with Cluster(*nodes, settings=settings, mount=False) as cluster:
        jobs = [cluster.start(on="cpus=all") for _ in range(3)]
        assert [cluster.info(f"proc/{job}")["nodes"] for job in jobs] == ["c", "b", "a"]


def test_the_drain_agent_drains_and_resumes_but_leaves_an_admins_drain(cluster):
    def agent(most):
        return cluster.start(f"exec {sys.executable} {EXAMPLES}/drain_agent.py {most} --every 0.1")

    cluster.write("nodes/d/ctl", "drain new disk\n")
    try:
        strict = agent(-1)  # any load is too much
        cluster.await_info("nodes/c", state="drained", reason="overloaded")
        cluster.write(f"proc/{strict}/ctl", "kill\n")
        cluster.wait(strict)
        cluster.write("nodes/a/ctl", "resume\n")
        agent(1e6)
        cluster.await_info("nodes/c", state="up")
        assert cluster.info("nodes/d")["reason"] == "new disk"
    finally:
        cluster.write("proc/query/kind=node/ctl", "resume\n")


def test_the_drain_agent_moves_a_job_to_the_calmest_node(cluster, monkeypatch):
    """The nodes share one host, so their loads are made up."""
    tend = runpy.run_path(str(EXAMPLES / "drain_agent.py"))["tend"]
    fixed = cluster.start("exec sleep 600", on="prefer:name=a")
    job = cluster.start("warn USR1@1m", "exec sleep 600", on="prefer:name=a")
    loads, real = {"a": "1000", "b": "0.2", "c": "0.1", "d": "0"}, uemfs.Cluster.nodes
    monkeypatch.setattr(
        uemfs.Cluster, "nodes", lambda *it: [n | {"load": loads[n["name"]]} for n in real(*it)]
    )
    try:
        with cluster.connect() as api:
            tend(api, 1, {})
        cluster.await_info(f"proc/{job}", state="running", nodes="d", attempt=2)
        assert cluster.info(f"proc/{fixed}")["nodes"] == "a"
    finally:
        cluster.uem("resume", "a")
