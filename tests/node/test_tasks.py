"""A task engine by itself: what its tasks leave behind, and how they are ended."""

import os
import pwd
import signal
import time

import psutil

from harness.needs import need, need_program, need_root
from harness.waiting import eventually
from tests.node.members import state_of

# Prints the pid of a daemon in its own session, which is deaf to TERM.
DAEMON = """(setsid sh -c 'trap "" TERM; echo $$ > {0}; exec sleep 1000' &)
until grep -qs sleep /proc/$(cat {0} 2>&-)/comm; do sleep 0.01; done""".replace("\n", "; ")


async def test_what_a_task_leaves_behind_may_finish_and_its_output_is_the_tasks(node, tmp_path):
    late = "while kill -0 $0 2>&-; do sleep 0.01; done; sleep 0.05; echo late $UEM_TASK"
    lines = [f"(setsid sh -c '{late}' $$ &); echo early $UEM_TASK; exit {it}" for it in (0, 3)]
    lines.append("bash -c 'seq 300000 > >(gzip -9 > numbers.gz)'")
    member = await node.tasks(*lines, slots=2, kill_grace_s=1000, directory=str(tmp_path))
    assert await member.results() == [(0, ""), (3, ""), (0, "")]
    assert all(b"early %d\nlate %d\n" % (it, it) in member.output() for it in (0, 1))
    assert (await node.run("zgrep", "-c", "", f"{tmp_path}/numbers.gz"))[1] == b"300000\n"


async def test_what_outlasts_the_grace_is_killed_before_the_next_task(node, tmp_path):
    lines = DAEMON.format("pid"), "! kill -0 $(cat pid) 2>&-"
    member = await node.tasks(*lines, kill_grace_s=0.1, directory=str(tmp_path))
    reason = "killed what it left running after 0.1 s: sleep"
    assert await member.results() == [(0, reason), (0, "")]
    assert member.output("stderr") == f"uemfs: {reason}\n".encode()


async def test_a_late_task_goes_with_all_that_it_started(node, tmp_path):
    lines = DAEMON.format("pid") + "; sleep 1000", "! kill -0 $(cat pid) 2>&-"
    options = {"kill_grace_s": 0.1, "directory": str(tmp_path)}
    member = await node.tasks(*lines, tasktime=1.5, **options)
    assert await member.results() == [(124, "the task ran past its limit of 1.5 s"), (0, "")]
    assert (tmp_path / "pid").read_text()


async def test_a_task_whose_rest_is_interrupted_has_not_succeeded(node, tmp_path):
    line = "sleep 1000 & echo $$ $! > pids.new; mv pids.new pids"
    member = await node.tasks(line, kill_grace_s=1000, directory=str(tmp_path))
    eventually((tmp_path / "pids").exists)
    first, rest = (tmp_path / "pids").read_text().split()
    worker = eventually(lambda: not os.path.exists(f"/proc/{first}") and parent_of(rest))
    eventually(lambda: state_of(worker) == "S")
    member.process.kill()
    assert await member.results() == [(143, "what it left running was interrupted")]
    assert not state_of(rest)


async def test_what_cannot_be_killed_does_not_hold_up_later_tasks(node, public):
    need_root()
    need(not os.statvfs(public).f_flag & os.ST_NOSUID, "a directory for setuid programs")
    nobody = pwd.getpwnam("nobody")
    os.chown(public, nobody.pw_uid, nobody.pw_gid)
    public.chmod(0o700)  # so that no other user reaches what follows
    await node.run("install", "-m", "4755", need_program("setpriv"), f"{public}/setpriv")
    stays = "./setpriv --reuid=0 sh -c 'echo $$ > pid; exec sleep 1000'"
    line = f"{stays} & until [ -s pid ]; do sleep 0.01; done"
    options = {"user": "nobody", "kill_grace_s": 0.1, "directory": str(public)}
    member = await node.tasks(line, "kill -0 $(cat pid) 2>&1", **options)
    (_, first), second = await member.results()
    assert "left running" in first and second == (1, "") and b"not permitted" in member.output()
    assert not state_of(int((public / "pid").read_text()))


async def test_time_in_which_the_job_is_stopped_does_not_make_a_task_late(node, tmp_path):
    line = "touch begun; until [ -e go ]; do sleep 0.01; done"
    member = await node.tasks(line, tasktime=1.5, directory=str(tmp_path))
    eventually((tmp_path / "begun").exists)
    member.process.signal(signal.SIGSTOP)
    time.sleep(1.6)
    member.process.signal(signal.SIGCONT)
    time.sleep(0.1)
    (tmp_path / "go").touch()
    assert await member.results() == [(0, "")]


async def test_a_tmpdir_that_the_node_lacks_is_made_or_else_not_needed(node, tmp_path):
    lines = "head -c 1000000 /dev/zero", "rm $(mktemp)"
    for scratch in (tmp_path / "a" / "b", "/proc/no/such"):
        member = await node.tasks(*lines, overrides={"TMPDIR": str(scratch)})
        assert await member.results() == [(0, ""), (0, "")]
        assert member.output() == bytes(1_000_000)


def parent_of(pid):
    return psutil.Process(int(pid)).ppid()
