import os
import tempfile
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.needs import need_root
from tests.mount.mounting import Mount


@pytest.fixture(scope="session")
def two_nodes():
    with Cluster("name=a os=mos cpus=2", "name=b cpus=2", mount=False) as cluster:
        yield cluster


@pytest.fixture
def site(two_nodes):
    yield two_nodes
    two_nodes.clear()
    with two_nodes.connect() as api:  # ended jobs would make each walk of the tree longer
        for info in api.jobs():
            api.job(info["id"]).release()


@pytest.fixture
def mount(site, tmp_path):
    with Mount(tmp_path / "mnt", site.socket()) as mounted:
        yield mounted


@pytest.fixture
def open_place():
    """A mount point that other users can reach, for tests that act as them."""
    need_root()
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name, "mnt")
