"""Output within its user's share of the disk, and a task list's within the quota."""

import asyncio
import shutil
import subprocess

import pytest

from harness.needs import need, need_root
from harness.waiting import eventually
from tests.node.members import Node, state_of
from tests.node.test_streams import follow
from uemfs.node.shepherd.order import NO_QUOTA
from uemfs.store.database import LEAST_FREE_BYTES

MIB = 1 << 20
DISK = 32 * MIB  # besides what is in nobody's share
FULL = "its user's output has filled their share of the node's disk"


def prints(size):
    return f"head -c {size} /dev/zero"


@pytest.fixture
def disk(tmp_path):
    need_root()
    size = f"size={DISK + LEAST_FREE_BYTES}"
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", size, "small", tmp_path])
    need(mounted.returncode == 0, "the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_flood_fails_at_half_the_disk_and_spares_even_its_users_other_jobs(disk):
    async with Node(disk) as node:
        own = await node.sh(f"read line; {prints(MIB)}", stdin=None, user="nobody")
        flood = await node.start("yes", user="nobody")
        outcome = await flood.ended()
        assert (outcome.state, outcome.exit) == ("failed", 143) and FULL in outcome.reason
        assert outcome.stdout_size == pytest.approx(DISK / 2, rel=0.01)
        await own.process.feed(0, b"\n", True)
        assert (await own.ended()).state == "done"
        assert (await node.run("sh", "-c", prints(6 * MIB), user="daemon"))[0].state == "done"


async def test_ended_jobs_count_until_they_are_released_also_after_a_restart(disk):
    async with Node(disk) as node:
        members = []
        while not members or (await members[-1].ended()).state == "done":
            members.append(await node.sh(prints(MIB), user="nobody"))
        assert len(members) == 24 and FULL in members[-1].process.outcome.reason
    for kept in (disk / "shares").glob("*/*"):
        kept.unlink()  # as a power cut may
    async with Node(disk) as node:
        outcome, _ = await node.run("sh", "-c", prints(MIB), user="nobody", key="refused")
        assert FULL in outcome.reason
        for member in members[:3]:
            await node.runner.discard(member.key)
        outcome, _ = await node.run("sh", "-c", prints(MIB), user="nobody", key="kept")
        assert outcome.state == "done"


async def test_jobs_that_flood_together_with_no_daemon_leave_room_for_others(disk, public):
    first = await Node(disk).__aenter__()
    script = f"echo $PPID; until [ -e {public}/go ]; do sleep 0.02; done; exec yes"
    floods = [await first.sh(script, user="nobody") for _ in range(6)]
    shepherds = [(await it.pids())[0] for it in floods]
    await first.runner.close()
    (public / "go").touch()
    eventually(lambda: not any(map(state_of, shepherds)))
    assert shutil.disk_usage(disk).free - LEAST_FREE_BYTES > DISK / 5
    async with Node(disk) as node:
        for flood in floods:
            assert FULL in (await (await node.adopt(flood.key)).ended()).reason
        outcome, _ = await node.run("sh", "-c", prints(2 * MIB), user="daemon", key="other")
        assert outcome.state == "done"
        assert [it.name for it in (disk / "shares").glob("*/*")] == ["ended"] * 2


async def test_transient_output_waits_for_its_reader_at_the_share(disk):
    async with Node(disk) as node:
        member = await node.sh(prints(2 * DISK), transient=True)
        await member.until(lambda: member.process.blocked)
        await follow(member.process.spool("stdout"), drop=True)
        outcome = await member.ended()
        assert (outcome.state, outcome.stdout_size) == ("done", 2 * DISK)


async def test_transient_output_fails_if_its_reader_can_drop_no_more(disk):
    async with Node(disk) as node:
        member = await node.sh(prints(2 * DISK), transient=True)
        await follow(member.process.spool("stdout"))
        assert FULL in (await member.ended()).reason


async def test_a_task_that_floods_fails_alone(disk):
    async with Node(disk) as node:
        member = await node.tasks("yes", prints(4 * MIB), user="nobody")
        (status, reason), other = await member.results()
        assert status == 137 and FULL in reason and other == (0, "")
        assert member.output() == b"y\n" * (MIB // 8) + bytes(4 * MIB)


@pytest.mark.parametrize(("quota", "cause"), [(NO_QUOTA, FULL), (MIB, "spool_quota")])
async def test_a_task_list_fails_once_it_can_keep_no_more(disk, quota, cause):
    async with Node(disk) as node:
        member = await node.tasks(*[prints(200_000)] * 400, slots=2, quota=quota)
        results, outcome = await member.results(), await member.ended()
        assert outcome.state == "failed" and cause in outcome.reason and len(results) < 200
        assert any(status == 137 and cause in reason for status, reason in results)
        assert outcome.stdout_size >= results.count((0, "")) * 200_000 > 0
        assert shutil.disk_usage(disk).free - LEAST_FREE_BYTES > DISK * 0.45


async def test_a_transient_task_list_waits_for_its_reader_at_the_share(disk):
    async with Node(disk) as node:
        member = await node.tasks(*[prints(2 * MIB)] * 30, slots=2, transient=True)
        await member.until(lambda: member.process.blocked == "stdout")
        reader = asyncio.create_task(follow(member.process.spool("stdout"), drop=True))
        assert await member.results() == [(0, "")] * 30
        await reader
