"""Signals that cut short work which the exit status does not cover."""

import os
import signal

import pytest

from harness.waiting import eventually
from tests.node.members import state_of


async def finishing(node):
    member = await node.sh("echo $$; sleep 1000 &", kill_grace_s=1000)
    (program,) = await member.pids()
    eventually(lambda: not os.path.exists(f"/proc/{program}"))
    return member


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_a_signal_while_the_rest_finishes_is_no_success(node, number):
    member = await finishing(node)
    member.process.signal(number)
    outcome = await member.ended()
    assert (outcome.state, outcome.exit) == ("failed", 128 + number)
    assert outcome.reason == "what it left running was interrupted"


async def test_a_kill_while_the_rest_finishes_shows_in_the_status(node):
    member = await finishing(node)
    member.process.kill()
    assert (await member.ended()).exit == 143


async def test_ctrl_c_waits_only_for_what_heeds_it(node):
    ignores = "sh -c 'echo $$; exec sleep 1000' &"
    heeds = "sh -c 'trap \"sleep 0.5; echo saved; exit\" INT; echo $$; read line'"
    script = f"{ignores} env --default-signal=INT {heeds} <&3 & wait"
    member = await node.sh(f"exec 3<&0; {script}", stdin=None, kill_grace_s=1000)
    pids = await member.pids(2)
    member.process.signal(signal.SIGINT)
    outcome = await member.ended()
    assert outcome.exit == 130 and outcome.reason.endswith(" s: sleep")
    assert member.output().endswith(b"saved\n") and not any(map(state_of, pids))


async def test_a_program_that_survives_a_signal_keeps_the_whole_grace(node):
    late = "echo; while kill -0 $0 2>&-; do sleep 0.01; done; sleep 0.5; echo late"
    script = f"trap 'exit 0' INT; sh -c '{late}' $$ & read line"
    member = await node.sh(script, stdin=None, kill_grace_s=1000)
    await member.lines()
    member.process.signal(signal.SIGINT)
    outcome = await member.ended()
    assert (outcome.state, outcome.reason, member.output()) == ("done", "", b"\nlate\n")


@pytest.mark.parametrize(
    ("status", "result"), [(0, (143, "it was told to end, and exited with 0")), (7, (7, ""))]
)
async def test_a_task_that_is_told_to_end_has_not_succeeded(node, tmp_path, status, result):
    line = f"trap 'exit {status}' TERM; touch ready; while :; do sleep 0.01; done"
    member = await node.tasks("true", line, kill_grace_s=1000, directory=str(tmp_path))
    eventually((tmp_path / "ready").exists)
    member.process.kill()
    assert await member.results() == [(0, ""), result]
