"""Three levels of real registries, over nodes that are simulated."""

import pytest

from benchmarks.estate import Estate, matches
from tests.support.waiting import eventually

NODES = 120


@pytest.fixture(scope="module")
def estate():
    with Estate(NODES) as estate:
        estate.populate()
        yield estate


def test_a_tag_written_at_a_rack_is_found_at_the_root(estate):
    seat = estate.seats[-1]
    with estate.connect(seat.rack) as rack, estate.connect() as root:
        rack.write(f"nodes/{seat.name}/ctl", "tag colour=red\n")
        eventually(lambda: matches(root, "colour=red"), lambda names: names == [seat.name])


def test_a_group_spans_every_site_and_leaves_all_free(estate):
    with estate.connect(estate.seats[0].rack) as rack, estate.connect() as root:
        with rack.allocate(f"num={NODES}") as job:
            assert set(job.info()["nodes"].split(",")) == {seat.name for seat in estate.seats}
            assert matches(root, "cpus_free=64") == []
            job.ctl("stdin", "/dev/null")
            job.exec("true")
            assert job.wait(60) == 0
        eventually(lambda: matches(root, "cpus_free=64"), lambda names: len(names) == NODES)
