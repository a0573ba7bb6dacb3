import signal

import pytest

pytest.register_assert_rewrite("harness")

from harness.cluster import INSTRUMENTS, README_OPTIONS, Cluster, SharedCluster  # noqa: E402

Cluster.instruments = (INSTRUMENTS / "blocking.py",)

# A shell starts a background command with these ignored, which every child would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)


@pytest.fixture(scope="session")
def cluster():
    """README's nodes a, b, c and d, with four CPUs each.

    The jobs and programs that a test leaves in it are ended. It must undo other changes itself.
    """
    with SharedCluster(options=README_OPTIONS) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _clear_shared_clusters(request):
    yield
    for cluster in {it for it in request.node.funcargs.values() if isinstance(it, SharedCluster)}:
        cluster.clear()
