from pathlib import Path

import pytest

from harness.cluster import SharedCluster


class Shrunk(SharedCluster):
    instruments = (*SharedCluster.instruments, Path(__file__).with_name("shrinking.py"))


@pytest.fixture(scope="package")
def small():
    """With limits so low that a few dozen jobs are past them."""
    with Shrunk("name=a cpus=2", "name=b cpus=1") as cluster:
        yield cluster
