import os
import tempfile
from pathlib import Path

import pytest

from tests.support.needs import need_root


@pytest.fixture
def open_place():
    """A mount point that other users can reach, for tests that act as them."""
    need_root()
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name, "mnt")
