"""A shepherd serves its user's next member, and nothing of one member reaches the next."""

import asyncio
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness.needs import need, need_program, need_root
from harness.waiting import eventually
from tests.node.members import Node, state_of
from uemfs.node.activity.gauge import Gauge
from uemfs.node.running import accounts, peaks, runner, shepherds
from uemfs.node.running.connection import ShepherdConnection

REUSABLE_BYTES = peaks.REUSABLE_BYTES
CPUS = sorted(os.sched_getaffinity(0))
# The shepherd's pid, and then all that a program inherits.
INHERITED = """
echo $PPID; env | sort; pwd; umask; id; ls /proc/$$/fd; grep -v locks /proc/$$/limits
grep -E '^(Sig[BIP]|ShdPnd|Cpus_allowed:|NoNewPrivs)' /proc/self/status
cut -d ' ' -f 19,40,41 /proc/$$/stat; cat /proc/$$/oom_score_adj; readlink /proc/$$/ns/*; ionice
"""
EACH_THREAD = "for t in $(ls /proc/$PPID/task); do {} $t; done"
LAST_THREAD = "{} $(ls /proc/$PPID/task | grep -vx $PPID)"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(shepherds, "IDLE_S", 600)
    # A program that is read from the disk for the first time is charged to its member.
    monkeypatch.setattr(peaks, "REUSABLE_BYTES", 1 << 40)


async def inherited(node, **options):
    outcome, printed = await node.run("sh", "-c", INHERITED, **options)
    assert outcome.state == "done"
    shepherd, rest = printed.decode().split("\n", 1)
    return int(shepherd), rest


async def shepherd_of(node, script="", **options):
    return int((await node.run("sh", "-c", f"echo $PPID; {script}", **options))[1].split()[0])


@pytest.mark.parametrize("cpus", [(), (CPUS[0],)])
async def test_the_next_member_has_the_same_shepherd_and_inherits_nothing(node, tmp_path, cpus):
    shepherd, before = await inherited(node, cpus=cpus)
    held = sorted(os.listdir(f"/proc/{shepherd}/fd"), key=int)
    script = "ulimit -n 50; cd /proc; for s in USR1 TERM CHLD; do kill -$s $PPID; done; exit 1"
    other = {"environment": {"SECRET": "1", "PATH": "/usr/bin:/bin"}, "umask": 0o077}
    other |= {"directory": str(tmp_path), "stdin": None, "stderr": "errors", "time_limit_s": 600}
    assert await shepherd_of(node, script, cpus=cpus, **other) == shepherd
    assert os.readlink(f"/proc/{shepherd}/cwd") == "/"
    assert await inherited(node, cpus=cpus) == (shepherd, before)
    eventually(lambda: len(os.listdir(f"/proc/{shepherd}/fd")) <= len(held))


@pytest.mark.parametrize(
    "script",
    [
        "prlimit --pid $PPID --nofile=200:200",
        "prlimit --pid $PPID --msgqueue=0:",
        "prlimit --pid $PPID --locks=5:5",
        LAST_THREAD.format("renice -n 19 -p"),
        EACH_THREAD.format("renice -n 19 -p"),
        EACH_THREAD.format("chrt --batch -p 0"),
        EACH_THREAD.format("ionice -c 3 -p"),
        EACH_THREAD.format(f"taskset -cp {CPUS[-1]}"),
        LAST_THREAD.format(f"taskset -cp {CPUS[-1]}"),
        "echo 500 > /proc/$PPID/oom_score_adj",
    ],
)
async def test_what_a_member_does_to_its_shepherd_does_not_reach_the_next(node, script):
    for program in "prlimit", "renice", "chrt", "ionice", "taskset":
        need_program(program)
    _, before = await inherited(node)
    outcome, _ = await node.run("sh", "-c", script)
    assert outcome.state == "done" or "grep" in script  # under cgroup v2 it has one thread
    assert (await inherited(node))[1] == before


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
async def test_an_idle_shepherd_that_is_stopped_or_killed_is_replaced(node, tmp_path, number):
    shepherd = await shepherd_of(node)
    os.kill(shepherd, number)
    eventually(lambda: state_of(shepherd) in ("T", ""))
    assert await shepherd_of(node, "echo ran >> runs", directory=str(tmp_path)) != shepherd
    assert (tmp_path / "runs").read_text() == "ran\n"
    eventually(lambda: not state_of(shepherd))


async def test_a_member_whose_shepherd_dies_before_it_has_answered_is_not_run_again(node, tmp_path):
    await shepherd_of(node)
    script = "echo ran >> runs; kill -KILL $PPID"
    outcome, _ = await node.run("sh", "-c", script, directory=str(tmp_path), silence_s=600)
    assert (outcome.state, (tmp_path / "runs").read_text()) == ("lost", "ran\n")


async def test_a_shepherd_serves_one_user_with_the_groups_that_they_have_now(node, monkeypatch):
    need_root()
    own, theirs = await shepherd_of(node), await shepherd_of(node, user="nobody")
    assert own != theirs
    assert (await shepherd_of(node, user="nobody"), await shepherd_of(node)) == (theirs, own)
    monkeypatch.setattr(os, "getgrouplist", lambda name, gid: [gid, 40001])
    monkeypatch.setattr(node.runner, "_accounts", accounts.Accounts())
    assert b"40001" in (await node.run("id", "-G", user="nobody"))[1].split()
    monkeypatch.undo()
    assert b"40001" not in (await node.run("id", "-G", user="nobody"))[1].split()


@pytest.mark.parametrize(
    "options",
    [
        {"overrides": {"UEM_ULIMIT": "nofile=200"}},
        {"overrides": {"UEM_ULIMIT": "cpu=100"}},
        {"cpus": (CPUS[-1],)},
        {"mem": 64 << 20},
        {"terminal": (5, 9)},
    ],
)
async def test_a_member_that_needs_another_set_up_shares_no_shepherd(node, options):
    shepherd, before = await inherited(node)
    other = await shepherd_of(node, **options)
    following, after = await inherited(node)
    assert other not in (shepherd, following) and after == before


async def test_a_shepherd_goes_after_an_incident(node):
    shepherd = await shepherd_of(node, "sleep 1000 &", kill_grace_s=0.05)
    eventually(lambda: not state_of(shepherd))
    member = await node.sh("echo $PPID; exec cat", stdin=None)
    (shepherd,) = await member.pids()
    member.process.signal(signal.SIGWINCH)
    await member.process.feed(0, b"", True)
    assert (await member.ended()).state == "done"
    eventually(lambda: not state_of(shepherd))


async def test_accounting_begins_anew(node):
    work = "import os, time\nheld = b'x' * (16 << 20)\n"
    work += "while time.process_time() < 0.2: os.write(1, b'')"
    shepherd = await shepherd_of(node, cpus=(CPUS[0],))
    big, _ = await node.run(sys.executable, "-ISc", work, cpus=(CPUS[0],))
    member = await node.sh("echo $PPID; exec cat", stdin=None, cpus=(CPUS[0],))
    assert await member.pids() == [shepherd]
    for cgroup in member.process.record.cgroups:
        for peak in Path(cgroup).glob("memory.max_usage_in_bytes"):
            assert int(peak.read_text()) < 16 << 20
    channel, reaped_s = member.process.channel, sum(psutil.Process(shepherd).cpu_times()[2:4])
    await member.process.feed(0, b"", True)
    small = await member.ended()
    assert small.cpu_seconds < 0.1 < big.cpu_seconds and small.max_rss < 16 << 20 < big.max_rss
    assert small.usage.syscalls < 100 < big.usage.syscalls
    assert channel.earlier_cpu_s == pytest.approx(reaped_s, abs=0.05)


@pytest.mark.parametrize(
    ("earlier", "options"),
    [
        ("dd if=/dev/zero of=/dev/null bs=24M count=1", {}),
        ("dd if=/dev/zero of=/dev/null bs=24M count=1", {"overrides": {"UEM_ULIMIT": "nofile=99"}}),
        ("head -c 24M /dev/zero > left", {}),
    ],
    ids=["needed", "needed, and the shepherd is replaced", "left in memory"],
)
async def test_the_peak_of_memory_is_never_an_earlier_members(
    tmp_path, monkeypatch, earlier, options
):
    monkeypatch.setattr(peaks, "REUSABLE_BYTES", REUSABLE_BYTES)
    monkeypatch.setattr(runner, "MEASURED_CPU_S", 0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        async with Node(tmp_path) as node:
            need("mem" not in node.runner.unenforced, "memory cgroups")
            large, _ = await node.run("sh", "-c", earlier, directory=in_memory)
            small, _ = await node.run("true", **options)
    assert small.peak < 20 << 20 < large.peak


def test_a_v2_cgroup_carries_over_its_peak(tmp_path, monkeypatch):
    """A directory stands in for the cgroup, for machines that have only v1."""
    monkeypatch.setattr(peaks, "REUSABLE_BYTES", REUSABLE_BYTES)
    (tmp_path / "memory.peak").write_text("900000\n")
    with closing(peaks.CarriedOver(str(tmp_path), unified=True)) as carried:
        assert carried.is_negligible()
        (tmp_path / "memory.peak").write_text("9000000\n")
        assert not carried.is_negligible()


def test_a_sample_before_the_shepherd_has_answered_counts_no_earlier_member():
    """This process stands in for the shepherd."""
    while not os.times().children_user + os.times().children_system:
        subprocess.run(["true"], check=True)
    process = SimpleNamespace(channel=ShepherdConnection())
    grant = SimpleNamespace(started_at=0.0, processes={0: process}, pinned={})
    assert Gauge(grant, 0).read([os.getpid()], 1.0).total_s == 0


async def test_a_shepherd_that_has_grown_goes_since_a_programs_peak_begins_at_its(node):
    usual, _ = await node.run("true")
    await node.run("true", environment=dict.fromkeys(map(str, range(200)), "x" * 100_000))
    member = await node.sh("sleep 0.1; cat > /dev/null", stdin=None)
    await member.process.feed(0, bytes(30 << 20), True)
    await member.ended()
    assert (await node.run("true"))[0].max_rss < usual.max_rss + (5 << 20)


async def test_a_shepherd_keeps_nothing_of_its_members_in_memory(node):
    large = dict.fromkeys(map(str, range(500)), "x" * 200)
    pids = [await shepherd_of(node, environment=large) for _ in range(60)]
    assert len(set(pids)) <= 2  # the first may have been near its limit


async def test_each_member_has_its_own_mark(node):
    need(resource.getrlimit(10)[1] == resource.RLIM_INFINITY, "no hard limit on locks")
    for _ in range(2):
        member = await node.sh("grep locks /proc/self/limits")
        await member.ended()
        assert int(member.output().split()[3]) == member.process.record.mark


async def test_idle_shepherds_are_few_and_go(tmp_path, monkeypatch):
    monkeypatch.setattr(shepherds, "MOST_IDLE", 2)
    async with Node(tmp_path) as node:
        members = [await node.sh("echo $PPID; exec cat", stdin=None) for _ in range(4)]
        pids = [(await it.pids())[0] for it in members]
        for member in members:
            await member.process.feed(0, b"", True)
            await member.ended()
        eventually(lambda: [it for it in pids if state_of(it)], pids[2:].__eq__)
    eventually(lambda: not any(map(state_of, pids)))
    monkeypatch.setattr(shepherds, "IDLE_S", 0.05)
    async with Node(tmp_path) as node:
        shepherd = await shepherd_of(node)
        await asyncio.to_thread(eventually, lambda: not state_of(shepherd))
    assert not list(Path(tmp_path, "sockets").iterdir())


async def test_a_shepherds_later_member_outlives_the_daemon_and_is_adopted(tmp_path):
    first = await Node(tmp_path).__aenter__()
    shepherd = await shepherd_of(first)
    member = await first.sh("echo $PPID; cat; exit 4", key="k", stdin=None, silence_s=600)
    assert await member.pids() == [shepherd]
    await first.runner.close()
    async with Node(tmp_path) as node:
        member = await node.adopt("k")
        await member.process.feed(0, b"", True)
        assert (await member.ended()).exit == 4
        eventually(lambda: not state_of(shepherd))
