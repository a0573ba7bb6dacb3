"""Input, spooled output and named output."""

import asyncio
import errno
import hashlib
import random
import shutil
import subprocess

import pytest

from harness.needs import need, need_root
from harness.waiting import eventually
from tests.node.members import Node
from uemfs.node.shepherd.order import QUOTA_SLACK_BYTES

MIB = 1 << 20
NOISE = random.Random(1).randbytes(30 * MIB)


async def follow(spool, drop=False):
    """Read a stream as it grows, and return its checksum."""
    digest, offset = hashlib.sha256(), 0
    while not (spool.ended and offset == spool.size):
        await spool.wait(offset)
        data = spool.read(offset, MIB)
        digest.update(data)
        offset += len(data)
        if drop:
            spool.drop(offset)
    return digest.digest()


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    path = tmp_path_factory.mktemp("noise") / "noise"
    path.write_bytes(NOISE)
    yield str(path)
    path.unlink()


@pytest.fixture
def small_disk(tmp_path):
    need_root()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", tmp_path])
    need(mounted.returncode == 0, "the right to mount")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_30_mb_on_both_streams_are_exact_for_every_reader(node, noise):
    member = await node.start("tee", "/dev/stderr", stdin=noise)
    readers = (follow(member.process.spool(name)) for name in ("stdout", "stdout", "stderr"))
    assert set(await asyncio.gather(*readers)) == {hashlib.sha256(NOISE).digest()}
    outcome = await member.ended()
    assert (outcome.exit, outcome.stdout_size, outcome.stderr_size) == (0, len(NOISE), len(NOISE))
    await node.runner.discard(member.key)


async def test_a_stream_ends_when_the_program_closes_it(node):
    member = await node.sh("printf last; exec >&-; read line", stdin=None)
    assert await follow(member.process.spool("stdout")) == hashlib.sha256(b"last").digest()
    assert not member.process.outcome and not member.process.spool("stderr").ended


async def test_input_is_exact_though_feeds_are_repeated_and_overlap(node):
    member = await node.start("sha256sum", stdin=None)
    chance, taken, data = random.Random(2), 0, NOISE[: 5 * MIB]
    while taken < len(data):
        offset = max(taken - chance.randrange(1000), 0)
        taken = await member.process.feed(offset, data[offset:][: chance.randrange(MIB)], False)
        assert await member.process.feed(0, b"", False) == taken
    await member.process.feed(taken, b"", True)
    await member.ended()
    assert member.output().split()[0].decode() == hashlib.sha256(data).hexdigest()


async def test_a_feed_waits_for_room_and_can_be_cancelled(node, tmp_path):
    script = "mkfifo go; echo; read line < go; wc -c"
    member = await node.sh(script, stdin=None, directory=str(tmp_path))
    await member.lines()
    await member.process.feed(0, bytes(2 * MIB), False)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(member.process.feed(2 * MIB, b"more", True), 0.1)
    (tmp_path / "go").write_text("\n")
    assert await member.process.feed(2 * MIB, b"more", True) == 2 * MIB + 4
    assert (await member.lines(2))[1] == str(2 * MIB + 4)


async def test_feeds_that_cannot_be_taken_are_refused(node):
    async def refusal(member, offset, data):
        with pytest.raises(OSError) as caught:
            await member.process.feed(offset, data, False)
        return caught.value.errno

    reader = await node.sh("cat; sleep 1000", stdin=None)
    assert await refusal(reader, 5, b"gap") == errno.EINVAL
    await reader.process.feed(0, b"all", True)
    assert await refusal(reader, 3, b"late") == errno.EPIPE
    deaf = await node.sh("exec <&-; echo; sleep 1000", stdin=None)
    await deaf.lines()
    assert await refusal(deaf, 0, b"x") == errno.EPIPE
    assert await refusal(await node.start("sleep", "1000"), 0, b"x") == errno.EPIPE

    full = await node.start("sleep", "1000", stdin=None)
    await full.process.feed(0, bytes(2 * MIB), False)
    waiting = asyncio.create_task(refusal(full, 2 * MIB, b"x"))
    full.process.kill()
    assert await waiting == errno.EPIPE


@pytest.mark.parametrize(("stream", "script"), [("stdout", "yes"), ("stderr", "yes >&2")])
async def test_a_member_fails_at_the_quota_and_may_clean_up(node, stream, script):
    cleans_up = f"trap 'seq 100000; seq 100000 >&2; exit 7' TERM; {script}"
    member = await node.sh(cleans_up, quota=100_000, kill_grace_s=1000)
    outcome = await member.ended()
    assert (outcome.state, outcome.exit, outcome.errno) == ("failed", 7, 0)
    assert "spool_quota of 100000 bytes" in outcome.reason
    member.process.spool(stream).drop(50_000)  # not transient, so nothing may go
    assert member.output(stream) == b"y\n" * ((100_000 + QUOTA_SLACK_BYTES) // 2)


async def test_output_that_ends_just_past_the_quota_is_whole(node):
    outcome, printed = await node.run("head", "-c", "3000", "/dev/zero", quota=1000)
    assert (outcome.state, printed) == ("done", bytes(3000))


async def test_transient_output_passes_through_a_small_window(node, noise):
    member = await node.start("cat", noise, transient=True, quota=MIB)
    await member.until(lambda: member.process.blocked)
    spool = member.process.spool("stdout")
    assert await follow(spool, drop=True) == hashlib.sha256(NOISE).digest()
    assert (await member.ended()).stdout_size == len(NOISE)
    assert (node.directory / f"{member.key}.stdout").stat().st_blocks * 512 < MIB
    for each in (member, await node.adopt(member.key)):
        with pytest.raises(OSError) as refusal:
            each.output()
        assert refusal.value.errno == errno.ERANGE


async def test_members_that_name_one_file_overwrite_nothing(node, tmp_path):
    path = tmp_path / "out"
    path.write_text("earlier\n")
    script = "for n in $(seq 100); do echo $0 out $n; echo $0 err $n >&2; done"
    both = {"stdout": str(path), "stderr": str(path)}
    results = await asyncio.gather(*(node.run("sh", "-c", script, each, **both) for each in "abcd"))
    assert [(outcome.exit, spooled) for outcome, spooled in results] == [(0, b"")] * 4
    lines = [
        f"{m} {stream} {n}" for m in "abcd" for stream in ("out", "err") for n in range(1, 101)
    ]
    assert sorted(path.read_text().splitlines()) == sorted(["earlier", *lines])


async def test_dev_stdout_names_the_programs_own_stream(node):
    _, printed = await node.run("sh", "-c", "echo 1; echo 2 >&2; echo 3", stderr="/dev/stdout")
    assert printed == b"1\n2\n3\n"


async def test_a_full_disk_fails_only_the_members_that_need_it(small_disk):
    async with Node(small_disk) as node:
        quiet = await node.sh("echo kept; read line; exit 5", stdin=None)
        await quiet.lines()
        flood = await node.start("yes")
        outcome = await flood.ended()
        assert (outcome.state, outcome.errno) == ("failed", errno.ENOSPC) and outcome.exit
        assert outcome.reason == "cannot keep the job's output: the node's disk is full"
        assert flood.output() == b"y\n" * (outcome.stdout_size // 2) != b""

        late = await node.start("true")
        assert late.process.outcome.reason == "cannot set up the job: the node's disk is full"
        await quiet.process.feed(0, b"\n", True)
        assert ((await quiet.ended()).exit, quiet.output()) == (5, b"kept\n")
        for member in (quiet, flood, late):
            assert (await node.adopt(member.key)).process.outcome == member.process.outcome

        await node.runner.discard(flood.key)
        eventually(lambda: shutil.disk_usage(small_disk).free)  # once its shepherd has exited
        assert (await node.run("echo", "room"))[1] == b"room\n"
