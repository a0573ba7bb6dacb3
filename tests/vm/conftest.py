import pytest

from harness import images
from harness.needs import need_program


@pytest.fixture(scope="session")
def linux(tmp_path_factory):
    return images.linux(tmp_path_factory.mktemp("linux"))


@pytest.fixture
def tiny(tmp_path):
    need_program("qemu-system-x86_64")
    return images.tiny(tmp_path / "tiny.img")
