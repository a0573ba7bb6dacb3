"""`set time= mem=` for running jobs, and all the verbs across restarts."""

import errno
import struct
import sys
import time
import zlib
from contextlib import suppress

import pytest

from harness.cluster import SharedCluster
from harness.gates import Gated
from harness.needs import need
from harness.waiting import eventually
from uemfs.node.running.files import MemberFiles
from uemfs.node.shepherd import record

M = 1 << 20
GROWER = """
import os, sys, time
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
ballast = b"x" * (150 << 20)
"""


@pytest.fixture(scope="module")
def site():
    nodes = "name=a cpus=4 mem=1G", "name=b cpus=4 mem=512M"
    with SharedCluster(*nodes, racks=1, settings={"lost_after": "2m"}) as site:
        (site.scratch / "grower.py").write_text(GROWER)
        yield site


def tell(site, job, line):
    site.write(f"proc/{job}/ctl", f"{line}\n")


def free_mem(site):
    return [int(site.info(f"nodes/{it}")["mem_free"]) // M for it in "ab"]


def member_record(site, job):
    return eventually(lambda: next((site.dir / "a/state/members").glob(f"{job}-*.member"), None))


def need_limits(site):
    need("mem" not in site.info("nodes/a").get("unenforced", ""), "a memory cgroup")


def test_memory_and_time_are_raised_from_a_shell_and_through_uem(site):
    need_limits(site)
    printed = site.sh(f"""
        grow="{sys.executable} $SCRATCH/grower.py $SCRATCH/grow"
        by_shell=$(cat queue/mem=64M/time=1h/clone)
        echo "exec $grow" > proc/$by_shell/ctl
        by_uem=$(cd /; uem submit --on mem=64M/time=1h -- $grow)
        unchanged=$(cd /; uem submit --on mem=64M -- $grow)
        for job in $by_shell $by_uem; do
            until grep -qx state=running proc/$job/info; do sleep 0.02; done
        done
        echo set mem=256M time=+1h > proc/$by_shell/ctl
        uem set $by_uem mem=+192M time=2h
        touch $SCRATCH/grow
        for job in $by_shell $by_uem; do
            echo $(cat proc/$job/wait; grep -E '^(mem|time)=' proc/$job/info)
        done
        cat proc/$unchanged/wait
    """)
    assert printed.splitlines() == [f"0 mem={256 * M} time=7200"] * 2 + ["137"]


def test_new_limits_hold_across_restarts_of_home_and_node(site):
    """The first limit must not run out before the change, so a slow machine gets a longer one."""
    for limit_s in 2, 10, 40:
        raised = Gated(site, f"name=a/mem=64M/time={limit_s}s")
        eventually(lambda job=raised: job.info["started"])
        with suppress(ProcessLookupError):
            tell(site, raised.id, "set time=+1h mem=128M")
            break
    later = site.start("exec sleep 600", on=f"name=a/time={limit_s}s")
    site.restart("a")
    site.restart("root")
    assert site.wait(later) == 124
    raised.running(time=limit_s + 3600, mem=128 * M)
    path = member_record(site, raised.id)  # by which a daemon ends a shepherd that is overdue
    assert MemberFiles(str(path.parent), path.stem).load().deadline > time.monotonic() + 3000
    eventually(lambda: free_mem(site), lambda free: free == [1024 - 128, 512])
    for ahead_s in 1, 10, 40:
        lowered_s = round(time.time() - float(raised.info["started"])) + ahead_s
        with suppress(OSError):  # if so much has been used up meanwhile
            tell(site, raised.id, f"set time={lowered_s}s")
            break
    assert site.wait(raised.id) == 124
    assert raised.info["reason"] == f"it ran past its time limit of {lowered_s} s"


def test_a_refusal_says_why_and_changes_no_node(site):
    job = Gated(site, "num=2/cpus=3/mem=256M/time=1h").running()
    unlimited = Gated(site, "name=a/time=1h").running()
    wide = Gated(site, "name=b/cpus=4")
    eventually(lambda: wide.info["reason"], lambda reason: "held for it" in reason)
    for line, fault in {
        "mem=768M": "the node b: 256M of memory is free, and that takes 512M more",
        "time=+1h mem=300M": f"the node b: it is held for {wide.id}",
        "time=1ms": "has had .* s already",
        "cpus=4": "only time, mem and num can change, not cpus",
        "time=": "give a running job one limit",
    }.items():
        with pytest.raises(OSError, match=fault):
            tell(site, job.id, f"set {line}")
        job.running(time=3600, mem=256 * M)
        eventually(lambda: free_mem(site), lambda free: free == [768, 256])
    with pytest.raises(OSError, match="started without mem="):
        tell(site, unlimited.id, "set mem=64M")
    tell(site, job.id, "set mem=128M time=30m")
    eventually(lambda: free_mem(site), lambda free: free == [896, 384])


def test_memory_is_not_lowered_beneath_its_use(site):
    need_limits(site)
    hog = "x = b'x' * (100 << 20); print(flush=True); import time; time.sleep(600)"
    job = site.start(f'exec {sys.executable} -c "{hog}"', on="mem=256M")
    eventually(lambda: site.read(f"proc/{job}/log/stdout"))
    with pytest.raises(OSError, match=r"already uses 1[0-9.]+M"):
        tell(site, job, "set mem=64M")
    assert site.info(f"proc/{job}")["state"] == "running"


def test_a_change_that_the_homes_death_cuts_short_is_undone(site):
    job = Gated(site, "num=2/mem=64M").running()
    slow = site.daemons()["b"]
    slow.suspend()
    try:
        site.spawn_sh(f"echo set mem=256M > proc/{job.id}/ctl")
        eventually(lambda: site.info("", via="a")["mem_free"], lambda it: it == str(768 * M))
        site.kill("root")
    finally:
        slow.resume()
    site.restart("root")
    eventually(lambda: free_mem(site), lambda free: free == [1024 - 64, 512 - 64])
    job.running(mem=64 * M)


def test_a_member_of_the_first_release_is_refused(site):
    """Its record is rewritten as that release made it."""
    job = Gated(site, "name=a/time=1h").running()
    path = member_record(site, job.id)
    tell(site, job.id, "set time=1h")  # so its program has started
    site.kill("a")
    content = bytearray(path.read_bytes())
    struct.pack_into("<H", content, len(record.MAGIC), 1)
    checksum = zlib.crc32(content[: record.HEADER.size] + content[record.CGROUPS_AT :])
    record.CHECKSUM.pack_into(content, record.HEADER.size, checksum)
    with path.open("r+b") as file:
        file.write(content[: record.DROPPED_AT])
    site.restart("a")
    site.await_info("nodes/a", state="up")
    with pytest.raises(OSError, match="started by an older release") as refusal:
        tell(site, job.id, "set time=+1h")
    assert refusal.value.errno == errno.EPROTO
    job.running(time=3600).end()


def test_a_pause_a_stop_and_a_requeue_outlast_the_home(site):
    ended = site.start("exec echo once")
    site.wait(ended)
    site.write("policy/ctl", "stop\n", via="a")
    try:
        stopped = site.start("stop", "exec true", "set cpus=2", directory="queue")
        tell(site, ended, "requeue")
        site.restart("root")
        user = site.info("policy")["paused_by"]
        for node in "ab":
            site.await_info(f"nodes/{node}", state="up")
        site.await_idle()
        beneath = site.start("exec true", directory="queue", via="a")
        for job in ended, beneath:
            site.await_info(f"proc/{job}", reason=f"waiting for the queue, which {user} has paused")
        assert site.wait(site.start("exec true", directory="cloud")) == 0
    finally:
        site.write("policy/ctl", "start\n")
    assert site.wait(ended) == site.wait(beneath) == 0
    assert site.read(f"proc/{ended}/stdout") == "once\nonce\n"
    site.await_info(f"proc/{stopped}", state="queued", cpus=2)
    site.uem("start", stopped)
    assert site.wait(stopped) == 0
