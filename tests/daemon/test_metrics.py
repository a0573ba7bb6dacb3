"""The `metrics` files, as Prometheus's own client reads them."""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.waiting import eventually

EXPORTER = Path(__file__).parents[2] / "examples/metrics_exporter.py"


def samples(text):
    families = list(text_string_to_metric_families(text))
    assert all(it.type != "unknown" and it.documentation for it in families)
    found = [sample for family in families for sample in family.samples]
    values = {" ".join((it.name, *it.labels.values())).strip(): it.value for it in found}
    assert len(values) == len(found)
    return values


def test_every_server_can_be_read_from_any_other(cluster):
    cluster.start("exec sleep 60", on="name=b/cpus=3", home="b")
    cluster.start("exec true", on="gpus=9", home="b", directory="queue")
    seen = samples(cluster.read("nodes/b/metrics", via="a"))
    assert seen["uem_server_info b node root"] == seen["uem_node_state b up"] == 1
    assert (seen["uem_cpus reserved"], seen["uem_cpus free"]) == (3, 1)
    assert (seen["uem_jobs running"], seen["uem_jobs queued"]) == (1, 1)
    assert 0 < seen["uem_oldest_queued_seconds"] < 60
    assert seen["process_start_time_seconds"] < time.time() < seen["uem_certificate_expiry_seconds"]
    top = samples(cluster.read("nodes/root/metrics", via="a"))
    assert (top["uem_nodes up"], top["uem_cpus free"]) == (4, 13)
    assert "uem_server_info a node root" in samples(cluster.read("metrics", via="a"))


def test_ended_jobs_are_counted(cluster):
    before = samples(cluster.read("nodes/c/metrics"))
    for command in "true", "false", "false":
        cluster.wait(cluster.start(f"exec {command}", home="c"), via="c")
    after = samples(cluster.read("nodes/c/metrics"))
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert (grown["uem_jobs_ended_total done"], grown["uem_jobs_ended_total failed"]) == (1, 2)
    assert grown["uem_job_wait_seconds_bucket 60"] == grown["uem_job_wait_seconds_count"] == 3
    assert grown["uem_job_wait_seconds_sum"] > 0


def test_the_exporter_lists_all_servers_and_serves_nothing_else(cluster):
    url = cluster.spawn(sys.executable, EXPORTER, "0").stdout.readline().split()[-1]

    def get(path):
        with build_opener(ProxyHandler({})).open(url + path) as reply:
            return reply.read().decode()

    targets = {it["labels"]["instance"]: it["labels"] for it in json.loads(get("/targets"))}
    assert sorted(targets) == ["a", "b", "c", "d", "root"]
    assert "uem_node_load d" in samples(get(targets["d"]["__metrics_path__"]))
    eventually(lambda: samples(get("/metrics"))["uem_nodes up"] == 4)
    for path in "/clone", "/nodes/a/info", "/nodes/absent/metrics", "/nodes/../metrics":
        with pytest.raises(HTTPError, match="404"):
            get(path)
