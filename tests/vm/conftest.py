import pytest

from harness import images


@pytest.fixture(scope="session")
def linux(needs_qemu, tmp_path_factory):
    return images.linux(tmp_path_factory.mktemp("linux"))


@pytest.fixture
def tiny(needs_qemu, tmp_path):
    return images.tiny(tmp_path / "tiny.img")
