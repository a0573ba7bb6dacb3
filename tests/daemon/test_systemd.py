"""The units in examples/systemd, unchanged, under a real systemd in a guest.

UEM_TEST_CGROUPS=v1 boots with cgroup v1. UEM_TEST_EARLIER names the virtual environment of a
release to upgrade from; without it, this version runs under the first release's unit.
"""

import os
import shlex
import sys
from pathlib import Path

import pytest

from harness.guest import run_under_systemd

SCRIPT = Path(__file__).with_name("systemd.sh")
OUT_OF_MEMORY = f"out of memory: a process was killed at the limit of {64 << 20} bytes"

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def seen(needs_qemu):
    earlier = os.environ.get("UEM_TEST_EARLIER", sys.prefix)
    script = f"""
        cd {shlex.quote(str(SCRIPT.parents[2]))}
        installed={shlex.quote(sys.prefix)} earlier={shlex.quote(earlier)}
        {SCRIPT.read_text()}
    """
    done = run_under_systemd(script, os.environ.get("UEM_TEST_CGROUPS", "v2"))
    assert done.returncode == 0, done.stdout
    return dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)


def test_jobs_outlast_the_change_from_the_first_releases_unit(seen):
    assert seen["upgraded"] == "running"


def test_jobs_outlast_a_reload_and_a_restart(seen):
    assert seen["restarted"] == "running running running"


def test_a_killed_node_is_started_again_and_adopts_its_jobs(seen):
    assert seen["killed"] == "running running running 1"


def test_jobs_are_still_confined_after_all_that(seen):
    assert seen["unenforced"] == ""
    assert "/uem.slice/uem-jobs.service/uemfs-" in seen["cgroups"]
    assert seen["CPUs"] == "0 1"
    assert (seen["old status"], seen["new status"]) == ("137", "137")
    assert seen["old reason"].startswith("out of memory")
    assert seen["new reason"] == OUT_OF_MEMORY


def test_a_job_that_is_killed_for_memory_stops_no_unit(seen):
    assert (seen["same daemon"], seen["units"]) == ("yes", "active active")


def test_jobs_are_not_held_to_a_services_defaults(seen):
    assert (seen["locked memory"], seen["most tasks"]) == ("unlimited", "max")
    assert int(seen["ignored signals"], 16) & 0x7FFFFFFF == 0  # the rest are the C library's


def test_a_killed_mount_comes_back_and_waits_for_the_registry(seen):
    assert seen["mounted"] == "registry 1"


def test_stopping_leaves_the_jobs_and_no_mount(seen):
    result, program, mounts = seen["stopped"].split()
    assert (result, mounts) == ("success", "0") and program.endswith("sh")


def test_the_journal_has_the_nodes_log_under_its_unit(seen):
    assert seen["logged"] == "4"
