"""Real daemons with more jobs than one turn, one page or the discipline's window takes."""

import re

import pytest

from harness.gates import Gated
from harness.many_jobs import restart_with_copies
from harness.needs import need_root
from harness.ninep_wire import Wire
from harness.users import acting_as
from harness.waiting import eventually
from uemfs.ninep import codec

MANY = 600


def count(cluster, terms):
    return len(cluster.read(f"proc/.query/{terms}/status").splitlines())


def queued(cluster, on, command="exec true"):
    return cluster.start(command, on=on, directory="queue")


def test_no_turn_deals_with_more_than_a_few_of_many_jobs(small):
    first, blocker = Gated(small, "name=b").running(), Gated(small, "name=a").running()
    terms = f"after={first.id}/cpus=2/time=60s"
    last = small.start("tag name=q", "exec true", on=terms, directory="queue", home="b")
    last = f"b.{int(last[2:]) + MANY - 1}"
    restart_with_copies(small, "b", MANY, kinds=20)
    eventually(lambda: count(small, "name=q/reason~succeed") == MANY)
    first.end()
    eventually(lambda: "estimated_start" in small.info(f"proc/{last}"))
    small.restart("root")
    eventually(lambda: "estimated_start" in small.info(f"proc/{last}"))
    small.write("proc/query/name=q/ctl", "kill\n")
    eventually(lambda: count(small, "name=q/state=killed") == MANY)
    assert [name for name in small.ls("proc") if name.startswith("b.")].count(last) == 1
    small.write("proc/query/name=q/ctl", "release\n")
    assert count(small, "name=q") == 0
    blocker.end()
    eventually(lambda: small.read("history").count('"name":"q"') == MANY)
    most = re.findall(r"in one turn: (\w+) (\d+)", small.log("root") + small.log("b"))
    assert {name for name, _ in most} == {"record", "join", "leave"}
    assert max(int(number) for _, number in most) < MANY / 4


@pytest.mark.parametrize("discipline", ["fcfs", "easy"])
def test_a_line_longer_than_the_window_keeps_its_order(small, discipline):
    small.write("policy/ctl", f"discipline {discipline}\n")
    blocker, path = Gated(small, "cpus=2").running(), small.scratch / discipline
    limits = [9, 9, 9, 9, 9, 8, 7, 9, 6, 5, 8, 8, 4, 9]
    jobs = [
        queued(small, f"cpus=2/time={limit}m", f"sh echo {number} >> {path}")
        for number, limit in enumerate(limits)
    ]
    eventually(lambda: "estimated_start" in small.info(f"proc/{jobs[-1]}"))
    small.write(f"proc/{jobs[1]}/ctl", "kill\n")
    blocker.end()
    assert small.wait(jobs[-1]) == 0
    assert path.read_text().split() == [str(it) for it in range(len(limits)) if it != 1]


def test_a_job_passes_from_behind_more_kinds_than_the_window_has_but_only_if_it_may(small):
    small.write("policy/ctl", "discipline fcfs\n")
    Gated(small, "name=a/time=1h").running()
    for limit in range(1, 12):
        queued(small, f"cpus=2/time={limit}m")
    long, short = (queued(small, f"name=a/time={limit}") for limit in ("2h", "1m"))
    assert "turn has not come" in small.await_info(f"proc/{short}", time=60)["reason"]
    small.write("policy/ctl", "discipline easy\n")
    assert small.wait(short) == 0
    assert small.info(f"proc/{long}")["state"] == "queued"
    assert small.info("policy")["discipline_set_aside"] == ""
    small.write("proc/query/state=queued/ctl", "kill\n")


def test_a_lookup_that_hangs_delays_only_the_user_whom_it_is_about(small):
    need_root()
    with acting_as("nobody"):
        wire = Wire(small.socket(), codec.LINUX, aname=None)
    with wire.socket:
        wire.send(0, *wire.attach())
        for lookup in "getpwuid", "getpwnam":
            eventually(lambda: f"{lookup} waits" in small.log("root"))  # noqa: B023
            assert small.uem("run", "echo", "served").stdout == "served\n"
            (small.dir / lookup).touch()
        assert wire.receive()[0] == codec.TATTACH + 1


def test_a_blocking_call_on_the_loop_fails_the_test_that_causes_it(small):
    with pytest.raises(OSError, match=r"Blocking call to pwd\.getpwuid"):
        small.read("nodes/a/metrics")
    with pytest.raises(AssertionError, match="BlockingError"):
        small.check_logs()
    small.directory.log("a").write_text("")
