"""Three levels of real registries, over nodes that are simulated."""

import pytest

from harness.simulated_cluster import SimulatedCluster, matches
from harness.waiting import eventually

NODES = 120


@pytest.fixture(scope="module")
def cluster():
    with SimulatedCluster(NODES) as cluster:
        cluster.populate()
        yield cluster


def test_a_tag_written_at_a_rack_is_found_at_the_root(cluster):
    place = cluster.places[-1]
    with cluster.connect(place.rack) as rack, cluster.connect() as root:
        rack.write(f"nodes/{place.name}/ctl", "tag colour=red\n")
        eventually(lambda: matches(root, "colour=red"), lambda names: names == [place.name])


def test_a_group_spans_every_site_and_leaves_all_free(cluster):
    with cluster.connect(cluster.places[0].rack) as rack, cluster.connect() as root:
        with rack.allocate(f"num={NODES}") as job:
            assert set(job.info()["nodes"].split(",")) == {place.name for place in cluster.places}
            assert matches(root, "cpus_free=64") == []
            job.ctl("stdin", "/dev/null")
            job.exec("true")
            assert job.wait(60) == 0
        eventually(lambda: matches(root, "cpus_free=64"), lambda names: len(names) == NODES)
