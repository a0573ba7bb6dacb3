"""Splices between nodes that have network namespaces of their own, and so counters."""

from itertools import pairwise
from pathlib import Path

import pytest

from harness.unshared_cluster import UnsharedCluster
from harness.waiting import eventually

GIGABYTE = 10**9


@pytest.fixture(scope="module")
def hosts():
    with UnsharedCluster(3, 2, {"kill_grace": "1s"}) as cluster:
        yield cluster


def traffic(host):
    """The bytes that have passed its interface, both ways."""
    lines = Path(f"/proc/{host.pid}/net/dev").read_text().splitlines()
    (fields,) = (line.split() for line in lines if host.interface in line)
    return int(fields[1]) + int(fields[9])


def io_of(process):
    counters = process.io_counters()
    return counters.read_chars + counters.write_chars


def pipeline(api, *lines):
    """Detached jobs on n1, n2 and so on."""
    ids = [api.read(f"cloud/name=n{it + 1}/clone").decode().strip() for it in range(len(lines))]
    for sender, receiver in pairwise(ids):
        api.job(receiver).ctl("splice", sender, "1", "0")
    for job, line in zip(ids, lines, strict=True):
        api.job(job).ctl("sh", line)
    return ids


def test_a_gigabyte_passes_neither_registry_nor_client_which_has_left(hosts, tmp_path):
    def counters():
        root = hosts.daemons()["root"]
        return traffic(hosts.hosts["root"]), io_of(root), traffic(hosts.hosts["n2"])

    gate, before = tmp_path / "gate", counters()
    source = f"until [ -e {gate} ]; do sleep 0.05; done; head -c {GIGABYTE} /dev/zero"
    with hosts.connect() as api:
        jobs = pipeline(api, source, "cat", "wc -c")
    gate.touch()
    with hosts.connect() as api:
        assert api.job(jobs[2]).stdout() == b"%d\n" % GIGABYTE
        assert [api.job(job).wait() for job in jobs] == [0, 0, 0]
    # A client has only the registry's socket, so all of its bytes are among the registry's.
    network, calls, middle = (now - then for now, then in zip(counters(), before, strict=True))
    assert network < 1e6 and calls < 1e6 and middle > 2 * GIGABYTE


def flowing(api):
    lines = "while echo tick; do sleep 0.05; done", "trap '' TERM; cat; echo clean end"
    sender, receiver = map(api.job, pipeline(api, *lines))
    next(receiver.stream())
    return sender, receiver


def assert_broken(sender, receiver):
    assert receiver.wait() != 0 and sender.wait() != 0
    assert (receiver.info()["state"], sender.info()["state"]) == ("failed", "failed")
    assert "splice" in receiver.info()["reason"]
    assert b"clean end" not in receiver.stdout()


def test_it_outlasts_the_registry(hosts):
    with hosts.connect() as api:
        sender, receiver = flowing(api)
        hosts.restart("root")
        size = len(api.read(f"proc/{receiver.id}/log/stdout"))
        eventually(lambda: len(api.read(f"proc/{receiver.id}/log/stdout")) > size)
        sender.kill()
        assert receiver.wait() == 0 and receiver.stdout().endswith(b"tick\nclean end\n")


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_daemon_that_dies_is_no_clean_end(hosts, node):
    eventually(lambda: not hosts.unsettled_nodes())
    with hosts.connect() as api:
        jobs = flowing(api)
        hosts.restart(node)
        assert_broken(*jobs)


def test_a_partition_is_no_clean_end(hosts):
    eventually(lambda: not hosts.unsettled_nodes())
    with hosts.connect() as api:
        sender, receiver = flowing(api)
        hosts.hosts["n1"].partition()
        receiver.wait()
        hosts.hosts["n1"].heal()
        assert_broken(sender, receiver)
