"""`priority=` under each discipline, on nodes made up here."""

from pathlib import Path

import pytest

from tests.policies.test_nodes import node, running
from uemfs.model.resources import Want
from uemfs.policies.decision import decide
from uemfs.policies.history import History
from uemfs.policies.live_machine import LiveMachine
from uemfs.policies.node_view import Demand, NodeView
from uemfs.policies.settings import PolicySettings
from uemfs.policies.waiting import Job, Waiting

MODULES = {"shortest": Path(__file__).parents[2] / "examples" / "shortest_first.py"}


@pytest.fixture(params=["easy", "fcfs", "weighted", "leveling", "coallocate", "shortest"])
def starts(request):
    """Which of the jobs start on `free` of 4 CPUs, the rest of which come free at time 100."""
    settings = PolicySettings(modules=MODULES).with_discipline(request.param)

    def run(free, **asked):
        jobs, demands = [], {}
        for number, (name, (user, cpus, limit, rank)) in enumerate(asked.items()):
            jobs.append(Job(name, number, 0, user, 1, cpus, limit, rank=rank))
            want = Want(name, user, {"cpus": cpus}, time_s=limit)
            demands[jobs[-1].kind] = Demand(str(cpus), want, ["a"])
        nodes = NodeView({"a": node("a", running(100, cpus=4 - free))})
        steps = decide(settings, LiveMachine(Waiting(jobs), 0, nodes, demands), History()).steps
        return [step for step in steps if isinstance(step, str)]

    return run


def job(user, own=0, admin=0, cpus=1, limit=500):
    return user, cpus, limit, (admin, admin or own)


def test_a_users_word_orders_their_own_jobs(starts):
    asked = {"low": job("u", -1, limit=1), "mid": job("u", limit=10), "high": job("u", 5)}
    assert starts(1, **asked) == ["high"]
    assert starts(3, **asked) == ["high", "mid", "low"]


def test_a_users_word_takes_no_turn_from_another(starts):
    assert starts(1, theirs=job("v"), high=job("u", 999)) == ["theirs"]


def test_a_lower_job_uses_only_room_that_does_not_delay_the_higher(starts):
    high = job("u", 1, cpus=4)
    assert starts(2, long=job("u"), high=high) == []
    assert starts(2, brief=job("u", limit=50), high=high) == ["brief"]


def test_an_admins_word_orders_all(starts):
    assert starts(1, theirs=job("v", 9, limit=1), raised=job("u", admin=1)) == ["raised"]
    assert starts(2, theirs=job("v"), raised=job("u", admin=1, cpus=4)) == []
    assert starts(1, lowered=job("u", admin=-1, limit=1), theirs=job("v")) == ["theirs"]
    assert starts(2, lowered=job("u", admin=-1, limit=1), theirs=job("v")) == ["theirs", "lowered"]
