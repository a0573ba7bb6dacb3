"""The CPU manager, `coallocate` and `maxjobs`, with real threads on two real CPUs."""

import json
import os
import sys
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.needs import need
from harness.waiting import eventually

# As many of its two threads compute as the file says. Hashing lets go of Python's lock.
WORKER = """
import hashlib, os, sys, threading, time
def work(number):
    while True:
        if number < int(os.readlink(sys.argv[1])):
            hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)
        else:
            time.sleep(0.05)
threading.Thread(target=work, args=(1,)).start()
print(os.getpid(), flush=True)
work(0)
"""


class Worker:
    def __init__(self, site, busy, on, *commands):
        self._site = site
        self._dial = site.scratch / f"dial{len(list(site.scratch.iterdir()))}"
        self.keep_busy(busy)
        start = json.dumps(["exec", sys.executable, "-Ic", WORKER, str(self._dial)])
        self.id = site.start(*commands, start, on=on, directory="queue")

    def keep_busy(self, threads):
        self._dial.with_suffix(".new").symlink_to(str(threads))
        self._dial.with_suffix(".new").replace(self._dial)

    def threads(self):
        pid = eventually(lambda: self._site.read(f"proc/{self.id}/log/stdout"))
        return [int(it.name) for it in Path(f"/proc/{int(pid)}/task").iterdir()]

    def await_cpus(self, count):
        """All its threads have the same ones."""
        masks = eventually(
            lambda: [os.sched_getaffinity(it) for it in self.threads()],
            lambda masks: len(masks[0]) == count and masks == [masks[0]] * 2,
        )
        return masks[0]


@pytest.fixture(scope="module")
def shared_site():
    need(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    with Cluster("name=a cpus=2 mem=4G", mount=False) as site:
        yield site


@pytest.fixture
def site(shared_site):
    shared_site.write("policy/ctl", "discipline coallocate\n")
    yield shared_site
    shared_site.clear()
    assert not {"cpus_idle", "cpus_over", "maxjobs_over"} & shared_site.info("nodes/a").keys()


def await_idle_cpus(site, least):
    eventually(lambda: float(site.info("nodes/a").get("cpus_idle", 0)) >= least)


def reason(site, job):
    info = site.info(f"proc/{job.id}")
    assert info["state"] == "queued"
    return info["reason"]


def test_a_lender_gets_its_cpu_back_also_after_a_restart(site):
    lender = Worker(site, 1, "cpus=2", "malleable")
    added = Worker(site, 1, "cpus=1/malleable")
    assert eventually(lambda: not lender.await_cpus(1) & added.await_cpus(1))
    site.await_info("nodes/a", cpus_free=0, cpus_over=1, accepting="no")
    site.await_info(f"proc/{lender.id}", share=1, cpus=2, malleable="")

    site.restart("a")
    lender.keep_busy(2)
    lender.await_cpus(2)
    site.await_info(f"proc/{lender.id}", share=2)
    if os.geteuid() == 0:
        eventually(lambda: {*map(os.sched_getscheduler, added.threads())} == {os.SCHED_IDLE})

    site.write(f"proc/{lender.id}/ctl", "kill\n")
    rigid = Worker(site, 1, "cpus=1")
    assert not rigid.await_cpus(1) & added.await_cpus(1)
    eventually(lambda: {*map(os.sched_getscheduler, added.threads())} == {os.SCHED_OTHER})


def test_a_rigid_job_neither_lends_nor_borrows(site):
    rigid = Worker(site, 0, "cpus=1")
    lender = Worker(site, 0, "cpus=1/malleable")
    added = Worker(site, 2, "cpus=1/malleable")
    assert added.await_cpus(1) == lender.await_cpus(1) != rigid.await_cpus(1)
    site.write(f"proc/{added.id}/ctl", "kill\n")
    site.wait(added.id)
    second = Worker(site, 1, "cpus=1")
    await_idle_cpus(site, 0.8)
    assert "short of free cpus" in reason(site, second)


def test_a_borrower_has_left_before_the_next_job_starts(site):
    lender = Worker(site, 0, "cpus=2/malleable")
    added = Worker(site, 1, "cpus=1/malleable")
    script = f"grep -h Cpus_allowed_list /proc/{added.threads()[0]}/status /proc/self/status"
    rigid = site.start(f"sh {script}", directory="queue")
    site.write(f"proc/{lender.id}/ctl", "kill\n")
    borrowers, own = site.read(f"proc/{rigid}/stdout").split()[1::2]
    assert borrowers.isdigit() and own.isdigit() and borrowers != own


def test_the_discipline_and_the_level_change_while_jobs_run(site):
    site.write("policy/ctl", "discipline fcfs\n")
    Worker(site, 0, "cpus=2/malleable/mem=1G")
    large = Worker(site, 0, "malleable/mem=3500M")
    small = Worker(site, 0, "malleable/mem=1G")
    await_idle_cpus(site, 1.5)
    site.write("nodes/a/ctl", "maxjobs 1\n")
    site.write("policy/ctl", "discipline coallocate\n")
    site.write("nodes/a/ctl", "maxjobs 2\n")
    assert reason(site, large) and reason(site, small)
    site.write("policy/ctl", "set LEVEL=1\n")
    site.write(f"proc/{large.id}/ctl", "kill\n")
    assert reason(site, small)
    site.write("policy/ctl", "set LEVEL=2\n")
    site.await_info(f"proc/{small.id}", state="running")
    site.await_info("nodes/a", maxjobs_free=0, accepting="no")
    site.write("nodes/a/ctl", "maxjobs 1\n")
    site.await_info("nodes/a", maxjobs_free=0, maxjobs_over=1)
    site.write("nodes/a/ctl", "maxjobs off\n")


def test_maxjobs_outlasts_a_restart(site):
    site.write("nodes/a/ctl", "maxjobs 1\n")
    first, second = Worker(site, 0, ""), Worker(site, 0, "")
    first.threads()
    site.restart("a")
    site.await_info("nodes/a", state="up", maxjobs=1, cpus_free=1, accepting="no")
    eventually(lambda: "at its maxjobs" in reason(site, second))
    for bad in ("0", "-1", "1.5", "many", "9" * 30):
        with pytest.raises(OSError, match="is not a number from 1"):
            site.write("nodes/a/ctl", f"maxjobs {bad}\n")
    site.write("nodes/a/ctl", "maxjobs OFF\n")
    site.await_info(f"proc/{second.id}", state="running")
    assert "maxjobs" not in site.info("nodes/a")
