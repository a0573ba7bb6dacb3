import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support.cluster import README_NODES, Cluster  # noqa: E402

_SHARED = pytest.StashKey[Cluster]()


@pytest.fixture(scope="session")
def cluster(request):
    """README's nodes a, b, c and d, with four CPUs each.

    The jobs and programs that a test leaves in it are ended. It must undo other changes itself.
    """
    with Cluster(*README_NODES) as cluster:
        request.config.stash[_SHARED] = cluster
        yield cluster


@pytest.fixture(autouse=True)
def _clear_the_shared_cluster(request):
    used = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    if used and used is request.config.stash.get(_SHARED, None):
        used.clear()
