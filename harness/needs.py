"""What a test needs of the machine."""

import os
import shutil

import pytest

# The markers of the tests that `make quick` leaves out. See tests/conftest.py.
SLOW_TOOLS = ("qemu", "slurm", "browser", "package_index")
undeclared: set[str] = set()  # those that the running test does not have


def need(condition, why):
    """Skip without it; in CI, where nothing may go untested, fail."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {why}")


def need_root():
    need(os.geteuid() == 0, "root")


def need_fuse():
    need(os.access("/dev/fuse", os.R_OK | os.W_OK), "access to /dev/fuse")
    need_program("fusermount3")


def need_program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    need(path, f"the program {name}")
    return path


def require_marker(tool):
    """For a helper that uses one of `SLOW_TOOLS`, so that no test can do so unmarked."""
    assert tool not in undeclared, f"this test must take the fixture needs_{tool}"


def need_qemu():
    require_marker("qemu")
    need_program("qemu-system-x86_64")
