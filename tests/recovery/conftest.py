import pytest

from harness.cluster import Cluster

pytest.register_assert_rewrite("tests.recovery.faults")

from tests.recovery.faults import bring_back  # noqa: E402

_NODES = "name=a cpus=8", "name=b cpus=8"


@pytest.fixture(scope="package")
def _patient():
    with Cluster(*_NODES, settings={"hold_grace": "3s"}, mount=False) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def _hasty():
    with Cluster(*_NODES, settings={"lost_after": "3s"}, mount=False) as cluster:
        yield cluster


@pytest.fixture
def site(_patient):
    """Nodes a and b, whose absence loses no job within a test."""
    yield from _lend(_patient)


@pytest.fixture
def hasty_site(_hasty):
    """Likewise, but jobs are lost after 3 s."""
    yield from _lend(_hasty)


def _lend(cluster):
    yield cluster
    bring_back(cluster, *{"root", "a", "b"} - cluster.daemons().keys())
    cluster.clear()
