"""Signals, limits, and that nothing outlives its member."""

import asyncio
import errno
import os
import signal
import sys
from pathlib import Path

import pytest

from harness.waiting import eventually
from tests.node.members import state_of
from uemfs.node.running import runner, shepherds

# Prints four pids: a child, a grandchild, a daemon in its own session, and one deaf to TERM.
FAMILY = """
sleep 1000 & echo $!
sh -c 'sleep 1000 & echo $!; wait' &
(setsid env -i sh -c 'echo $$; exec sleep 1000 <&- >&- 2>&-' &)
sh -c 'trap "" TERM HUP; echo $$; exec sleep 1000' &
read line
"""


@pytest.fixture(params=["unpinned", "pinned"])
def cpus(request):
    """Pinned members are found by their cgroup, where there are any, and others by descent."""
    return (min(os.sched_getaffinity(0)),) if request.param == "pinned" else ()


async def test_kill_ends_the_whole_family(node, cpus):
    member = await node.sh(FAMILY, stdin=None, cpus=cpus, kill_grace_s=0.1)
    pids = await member.pids(4)
    member.process.kill()
    outcome = await member.ended()
    assert (outcome.state, outcome.exit, outcome.reason) == ("killed", 143, "killed on request")
    assert not any(map(state_of, pids))


async def test_what_outlasts_the_program_and_its_grace_is_killed_and_named(node, cpus):
    member = await node.sh(FAMILY, stdin=None, cpus=cpus, kill_grace_s=0.1)
    pids = await member.pids(4)
    eventually(lambda: {Path(f"/proc/{it}/comm").read_text() for it in pids}, {"sleep\n"}.__eq__)
    await member.process.feed(0, b"\n", True)
    outcome = await member.ended()
    assert (outcome.state, outcome.exit) == ("done", 0)
    assert outcome.reason == "killed what it left running after 0.1 s: sh, sleep"
    assert not any(map(state_of, pids))


@pytest.mark.parametrize("status", [0, 3])
async def test_what_the_program_leaves_behind_may_finish(node, cpus, status):
    late = "while kill -0 $0 2>&-; do sleep 0.01; done; sleep 0.05; echo late"
    script = f"(setsid sh -c '{late}' $$ &); exit {status}"
    outcome, printed = await node.run("sh", "-c", script, cpus=cpus, kill_grace_s=1000)
    assert (outcome.exit, outcome.reason, printed) == (status, "", b"late\n")


async def test_a_failure_is_named_beside_what_was_killed(node):
    script = "(printf 'a\\033b' > /proc/self/comm; echo; kill -STOP $BASHPID) & read line; exit 3"
    member = await node.start("bash", "-c", script, stdin=None, kill_grace_s=0.05)
    await member.lines()
    await member.process.feed(0, b"\n", True)
    named = "killed what it left running after 0.05 s: a?b"
    assert (await member.ended()).reason == f"exited with status 3; {named}"


async def test_a_kill_while_the_rest_finishes_is_no_success(node):
    member = await node.sh("echo $$; sleep 1000 &", kill_grace_s=1000)
    (program,) = await member.pids()
    eventually(lambda: not os.path.exists(f"/proc/{program}"))
    member.process.kill()
    assert (await member.ended()).state == "killed"


async def test_a_family_that_keeps_forking_is_ended(node, cpus, tmp_path):
    script = "echo; for n in $(seq 500); do sleep 1000 & echo $! >> pids; echo; done; wait"
    member = await node.sh(script, cpus=cpus, kill_grace_s=0.05, directory=str(tmp_path))
    await member.lines(20)
    member.process.signal(signal.SIGKILL)
    assert (await member.ended()).exit == 137
    assert not any(map(state_of, (tmp_path / "pids").read_text().split()))


async def test_term_leaves_time_to_clean_up(node):
    script = "trap 'sleep 0.1; echo saved; exit 7' TERM; echo; read line"
    member = await node.sh(script, stdin=None, kill_grace_s=1000)
    await member.lines()
    member.process.kill()
    outcome = await member.ended()
    assert (outcome.state, outcome.exit, member.output()) == ("killed", 7, b"\nsaved\n")


async def test_children_keep_their_grace_when_the_program_goes_at_once(node):
    child = "trap 'sleep 0.1; echo saved; exit' TERM; echo; read line"
    member = await node.sh(f'sh -c "{child}"; true', stdin=None, kill_grace_s=1000)
    await member.lines()
    member.process.kill()
    assert ((await member.ended()).exit, member.output()) == (143, b"\nsaved\n")


async def test_kill_follows_the_grace_time(node):
    member = await node.sh("trap '' TERM; echo; sleep 1000", kill_grace_s=0.1)
    await member.lines()
    member.process.kill()
    outcome = await member.ended()
    assert (outcome.state, outcome.exit) == ("killed", 137)


@pytest.mark.parametrize("script", ["sleep 1000", "trap '' TERM; sleep 1000", "kill -STOP $$"])
async def test_a_time_limit_gives_124(node, script):
    outcome, _ = await node.run("sh", "-c", script, time_limit_s=0.1, kill_grace_s=0.1)
    assert (outcome.state, outcome.exit) == ("timeout", 124)
    assert outcome.reason == "it ran past its time limit of 0.1 s"


async def test_a_limit_of_years_is_no_trouble(node):
    outcome, _ = await node.run("true", time_limit_s=1e12, kill_grace_s=1e12)
    assert outcome.state == "done"


async def test_stop_and_continue_reach_every_process(node, cpus):
    member = await node.sh(FAMILY, stdin=None, cpus=cpus, kill_grace_s=0.1)
    pids = await member.pids(4)
    for number, state in ((signal.SIGSTOP, "T"), (signal.SIGCONT, "S"), (signal.SIGSTOP, "T")):
        member.process.signal(number)
        eventually(lambda: set(map(state_of, pids)), {state}.__eq__)
    member.process.kill()
    assert (await member.ended()).exit == 143  # woken, so TERM did it


async def test_a_signal_that_does_not_exist_is_refused(node):
    member = await node.start("sleep", "1000")
    with pytest.raises(OSError, match="no signal 65"):
        member.process.signal(65)


async def test_a_member_stuck_on_a_path_can_be_killed(node, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "START_WAIT_S", 0.1)
    os.mkfifo(tmp_path / "nobody-writes")
    member = await node.start("cat", stdin=str(tmp_path / "nobody-writes"))
    assert (await node.run("true"))[0].state == "done"
    assert not member.process.outcome
    member.process.kill()
    assert (await member.ended()).state == "killed"


async def test_a_kill_at_any_moment_of_the_start_ends_it(node, monkeypatch):
    monkeypatch.setattr(runner, "START_WAIT_S", 0)
    for turns in range(0, 300, 10):
        member = await node.start("sleep", "1000")
        for _ in range(turns):
            await asyncio.sleep(0)
        member.process.kill()
        assert (await member.ended()).state == "killed"


async def test_a_killed_shepherd_loses_its_member_and_leaves_nothing(node, cpus):
    member = await node.sh("echo $PPID" + FAMILY, stdin=None, cpus=cpus)
    bystander = await node.start("cat", stdin=None, cpus=cpus)
    shepherd, *pids = await member.pids(5)
    os.kill(shepherd, signal.SIGKILL)
    outcome = await member.ended()
    assert (outcome.state, outcome.exit) == ("lost", 255) and "shepherd" in outcome.reason
    assert not any(map(state_of, pids))
    assert await member.pids(5) == [shepherd, *pids]
    await bystander.process.feed(0, b"", True)
    assert (await bystander.ended()).state == "done"


async def test_a_shepherd_outlasts_the_signals_meant_for_its_user(node):
    outcome, _ = await node.run("sh", "-c", "for s in TERM INT HUP TSTP; do kill -$s $PPID; done")
    assert outcome.state == "done"


@pytest.mark.parametrize(("limit_s", "state"), [(None, "killed"), (1, "timeout")])
async def test_a_stopped_shepherd_does_not_keep_its_member_alive(node, monkeypatch, limit_s, state):
    monkeypatch.setattr(shepherds, "OVERDUE_S", 0.1)
    script = "trap '' TERM; echo $PPID; echo $$; exec sleep 1000"
    member = await node.sh(script, time_limit_s=limit_s, kill_grace_s=0.3)
    pids = await member.pids(2)
    os.kill(pids[0], signal.SIGSTOP)
    if not limit_s:
        member.process.kill()
    outcome = await member.ended()
    assert outcome.state == state and "did not respond" in outcome.reason
    assert not any(map(state_of, pids))


async def test_a_killed_zygote_is_replaced(node):
    member = await node.sh("cut -d ' ' -f 4 /proc/$PPID/stat; read line", stdin=None)
    (zygote,) = await member.pids()
    os.kill(zygote, signal.SIGKILL)
    for _ in range(3):
        assert (await node.run("true"))[0].state == "done"
    await member.process.feed(0, b"\n", True)
    assert (await member.ended()).state == "done"


async def test_an_idle_shepherd_sleeps(node):
    member = await node.sh("echo $PPID; exec cat", stdin=None, time_limit_s=1000)
    (shepherd,) = await member.pids()

    def activity():
        return Path(f"/proc/{shepherd}/schedstat").read_text()

    async def slept_through_another_job():
        before = activity()
        await node.run("sleep", "1.1")
        return activity() == before

    assert await slept_through_another_job() or await slept_through_another_job()


async def test_cpu_time_and_peak_memory_include_orphans(node):
    work = "import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass"
    script = '("$0" -Sc "$1" &) | cat'
    outcome, _ = await node.run("sh", "-c", script, sys.executable, work)
    assert 0.29 <= outcome.cpu_seconds < 5
    assert 100 << 20 <= outcome.max_rss < 150 << 20


async def test_only_an_ended_member_can_be_discarded(node):
    member = await node.start("cat", stdin=None, key="discarded")
    with pytest.raises(OSError) as refusal:
        await node.runner.discard("discarded")
    assert refusal.value.errno == errno.EBUSY
    member.process.kill()
    await member.ended()
    await node.runner.discard("discarded")
    assert not list(node.directory.glob("discarded*"))
