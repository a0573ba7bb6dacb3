"""Members whose daemon is killed with SIGKILL, and a successor that finds them again."""

import os
import signal
import struct
import subprocess
import time
import zlib

import pytest

from harness.waiting import eventually
from tests.node import daemon
from tests.node.members import Node, order_of, state_of
from uemfs.node.running import shepherds

SAYS_WHO = "echo $PPID; echo $$; "


@pytest.fixture
def abandon(tmp_path):
    """Start members under a daemon, kill it, and return each one's shepherd and program."""

    def abandon(**launches):
        for launch in launches.values():
            launch.update(script=SAYS_WHO + launch["script"], directory=str(tmp_path))
        command = daemon.command("hold", tmp_path, launches)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=daemon.PROJECT, **pipes) as first:
            assert first.stdout.readline()
            first.kill()
        return [eventually(lambda key=key: pids_of(key), lambda p: len(p) == 2) for key in launches]

    def pids_of(key):
        return [int(word) for word in (tmp_path / f"{key}.stdout").read_text().split()[:2]]

    os.mkfifo(tmp_path / "go")
    return abandon


def await_end(*pids):
    eventually(lambda: not any(map(state_of, pids)))


async def test_running_members_go_on_under_the_successor(abandon, tmp_path):
    _, (_, sleeper), _ = abandon(
        reads={"script": "cat; exit 4", "stdin": None},
        sleeps={"script": "exec sleep 1000", "cpus": [min(os.sched_getaffinity(0))]},
        floods={"script": "yes", "quota": 1000, "transient": True},
    )
    async with Node(tmp_path) as node:
        assert sorted(node.runner.keys()) == ["floods", "reads", "sleeps"]
        reads, sleeps, floods = [await node.adopt(key) for key in ("reads", "sleeps", "floods")]
        await floods.until(lambda: floods.process.blocked == "stdout")
        await reads.process.feed(0, b"after\n", True)
        assert ((await reads.ended()).exit, (await reads.lines(3))[2]) == (4, "after")
        assert state_of(sleeper)
        sleeps.process.kill()
        assert (await sleeps.ended()).state == "killed" and not state_of(sleeper)


async def test_members_that_ended_meanwhile_are_whole(abandon, tmp_path):
    (talker, _), (late, _) = abandon(
        talks={"script": "read line < go; seq 100000; echo sorry >&2; exit 9"},
        late={"script": "sleep 1000", "time_limit_s": 1},
    )
    (tmp_path / "go").write_text("\n")
    await_end(talker, late)
    async with Node(tmp_path) as node:
        talks = await node.adopt("talks")
        assert (talks.process.outcome.exit, talks.output("stderr")) == (9, b"sorry\n")
        assert talks.output().split()[2:] == [b"%d" % n for n in range(1, 100_001)]
        assert (await node.adopt("late")).process.outcome.state == "timeout"
    assert not list((tmp_path / "sockets").iterdir())


async def test_a_shepherd_killed_meanwhile_is_cleared_up(abandon, tmp_path):
    ((shepherd, program),) = abandon(orphan={"script": "exec sleep 1000"})
    os.kill(shepherd, signal.SIGKILL)
    await_end(shepherd)
    assert state_of(program)
    async with Node(tmp_path) as node:
        assert (await (await node.adopt("orphan")).ended()).state == "lost"
        assert not state_of(program)


async def test_the_successor_knows_the_time_limit_of_a_stopped_shepherd(tmp_path, monkeypatch):
    first = await Node(tmp_path).__aenter__()
    script = SAYS_WHO + "trap '' TERM; exec sleep 1000"
    pids = await (await first.sh(script, key="k", time_limit_s=1, kill_grace_s=0.2)).pids(2)
    os.kill(pids[0], signal.SIGSTOP)
    await first.runner.close()
    monkeypatch.setattr(shepherds, "OVERDUE_S", 0.1)
    async with Node(tmp_path) as node:
        assert (await (await node.adopt("k")).ended()).state == "timeout"
        assert not any(map(state_of, pids))


async def test_input_resumes_at_the_byte_it_had_reached(tmp_path):
    first = await Node(tmp_path).__aenter__()
    await (await first.start("cat", key="k", stdin=None)).process.feed(0, b"one two", False)
    await first.runner.close()
    async with Node(tmp_path) as node:
        member = await node.adopt("k")
        assert await member.process.feed(0, b"", False) == 7
        await member.process.feed(4, b"two three", True)
        assert ((await member.ended()).exit, member.output()) == (0, b"one two three")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda record: b"", "it is damaged"),
        (lambda record: record[:100], "it is damaged"),
        (lambda record: b"\xff" * len(record), "it is damaged"),
        (lambda record: record[:14] + bytes(8) + record[22:], "it is damaged"),
        (lambda record: record + b"/sys/fs/cgroup/uemfs-another", "it is damaged"),
        (lambda record: record[:12] + struct.pack("<H", 999) + record[14:], "a later release"),
    ],
)
async def test_a_damaged_record_loses_one_member_and_runs_nothing(node, damage, cause):
    member = await node.start("echo", "once")
    await member.ended()
    path = node.directory / f"{member.key}.member"
    path.write_bytes(damage(path.read_bytes()))
    again = order_of("echo", "twice")
    process = await node.runner.spawn(member.key, again, lambda: None)
    assert process.outcome.state == "lost" and cause in process.outcome.reason
    assert process.spool("stdout").read(0, 100) == b"once\n"


async def test_a_running_member_outlives_damage_to_its_record(abandon, tmp_path):
    abandon(k={"script": "cat; exit 4", "stdin": None})
    (tmp_path / "k.member").write_bytes(b"")
    async with Node(tmp_path) as node:
        member = await node.adopt("k")
        await member.process.feed(0, b"", True)
        assert (await member.ended()).exit == 4


async def test_output_cut_short_as_by_a_power_cut_is_an_error(node):
    member = await node.start("echo", "all of it")
    await member.ended()
    os.truncate(node.directory / f"{member.key}.stdout", 3)
    assert member.output() == b"all"
    with pytest.raises(OSError, match="from byte 3 on is gone"):
        member.process.spool("stdout").read(3, 100)


async def test_a_record_of_format_1_is_read(node):
    header = b"uemfs member" + struct.pack("<HQ?dd", 1, 1 << 62, False, 9.0, 5.0)
    header += struct.pack("<I2Q?", zlib.crc32(header), 0, 0, True)
    ending = struct.pack("<BH1024sHdQQQ", 4, 124, b"too slow", 0, 1.5, 4096, 0, 0)
    ending += struct.pack("<3d2Q?", 2.0, 1.0, 0.5, 7, 9, False)
    (node.directory / "old.member").write_bytes(header + ending)
    outcome = (await node.adopt("old")).process.outcome
    assert (outcome.state, outcome.exit, outcome.reason) == ("timeout", 124, "too slow")
    assert (outcome.cpu_seconds, outcome.max_rss) == (1.5, 4096)
    assert outcome.usage == (2.0, 1.0, 0.5, 7, 9)


async def test_a_member_that_ended_with_no_daemon_is_known_to_have_ended_then(tmp_path):
    first = await Node(tmp_path).__aenter__()
    member = await first.sh("echo $PPID; echo $$; exec sleep 600", key="k", transient=True)
    shepherd, program = await member.pids(2)
    await first.runner.close()
    before = time.time() - 0.02  # files are stamped by a coarser clock
    os.kill(program, 9)
    eventually(lambda: not state_of(shepherd))
    after = time.time()
    eventually(lambda: time.time() > after + 0.05)
    for dropped in (1, 2):
        async with Node(tmp_path) as node:
            process = (await node.adopt("k")).process
            assert before <= process.ended_at <= after
            process.spool("stdout").drop(dropped)
