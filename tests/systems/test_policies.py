"""`match`, `learn` and co-location, as pure functions."""

import random
from math import inf

import pytest

from uemfs.model.query import parse
from uemfs.model.record import ServerRecord
from uemfs.model.resources import GrantSummary
from uemfs.model.systems import configuration
from uemfs.policies import ranking, settings
from uemfs.policies.app_history import AppHistory
from uemfs.policies.placement import Run, Traits

COMPUTING = {"parallelism": 12, "syscall_rate": 20, "switch_rate": 3, "kernel_share": 0.01}
TALKING = {"parallelism": 12, "syscall_rate": 9000, "switch_rate": 800, "kernel_share": 0.2}


def node(name, cpus=32, apps=(), **info):
    if lwkcpus := info.get("lwkcpus"):
        cpus, info = lwkcpus, info | {"os": "mos", "os_partition": "lwkcpus", "launcher": "yod"}
    info = {"os": "linux", "cpus": cpus, "cpus_free": cpus - len(apps)} | info
    grants = {f"j.{n}": GrantSummary("u", {"cpus": 1}, app=app) for n, app in enumerate(apps)}
    return ServerRecord(name, {key: str(value) for key, value in info.items()}, grants)


def rank(policy, terms, nodes, app_history):
    query = parse(tuple(terms.split("/")))
    cluster = app_history.cluster(query, nodes, nodes)
    return ranking.rank(policy, {}, ranking.request_of(query, "u"), cluster, 0)


class Series:
    """Runs of one application under `learn`, each on the node that it picks."""

    def __init__(self, *names):
        self.nodes = [node(name, os=name) for name in names]
        self.app_history, self.random = AppHistory({}), random.Random(1)

    def run(self, count, jitter=0.03, terms="app=x", **seconds):
        picks = ""
        for _ in range(count):
            picks += (name := rank("learn", terms, self.nodes, self.app_history).names[0])
            run = Run(f"os={name}", seconds[name] * self.random.lognormvariate(0, jitter))
            self.app_history.add(parse(tuple(terms.split("/"))), run, None)
        return picks


def test_match_sends_computing_to_the_partition_of_its_size_and_talking_to_linux():
    nodes = [node("l"), *(node(f"m{size}", lwkcpus=size) for size in (8, 12, 16))]
    rules = AppHistory({"hpcg": COMPUTING, "minife": TALKING})
    assert rank("match", "app=hpcg", nodes, rules).names[::3] == ["m12", "l"]
    assert rank("match", "app=minife/cpus=8", nodes, rules).names[0] == "l"
    assert rank("match", "app=new/cpus=8", nodes, rules).names[0] == "l"


def test_match_breaks_ties_by_load_though_the_noise_jitters():
    nodes = [node("a", load=9, noise=0.011), node("b", load=1, noise=0.019), node("c", noise=0.3)]
    assert rank("match", "app=x/cpus=4", nodes, AppHistory({"x": COMPUTING})).names == list("bac")


def test_match_learns_from_runs_and_a_rule_overrides_only_what_it_states():
    app_history = AppHistory({"x": {"kernel_share": 0.5}})
    for rate, parallelism in (10, 12), (90_000, 8), (20, 8):
        app_history.add(parse(("app=x",)), Run("", 1), Traits(parallelism, rate, 3, 0.01))
    assert app_history.traits("x") == Traits(12, 20, 3, 0.5)


def test_match_gives_an_unknown_job_room_to_show_its_parallelism():
    nodes = [node("m16", lwkcpus=16), node("m8", lwkcpus=8)]
    assert rank("match", "app=new", nodes, AppHistory({})).names[0] == "m16"


def test_learn_tries_each_twice_and_then_the_slower_seldom():
    picks = Series("a", "b", "c").run(200, a=13, b=10, c=23)
    assert picks[:3] == "abc" == "".join(sorted(picks[3:6])) and picks[6:20] == "b" * 14
    assert 2 < picks.count("c") < picks.count("a") <= 12


def test_learn_notices_that_the_best_has_slowed_down():
    series = Series("a", "b")
    series.run(30, a=10, b=13)
    assert series.run(15, a=20, b=13)[3:] == "b" * 12


def test_learn_notices_that_another_has_sped_up():
    series = Series("a", "b")
    series.run(30, a=10, b=13)
    assert series.run(35, a=10, b=5)[22:] == "b" * 13


def test_learn_returns_to_the_best_when_the_work_itself_has_grown():
    series = Series("a", "b")
    series.run(30, a=10, b=13)
    assert series.run(20, a=100, b=130)[10:] == "a" * 10


def test_learn_keeps_sizes_apart():
    series = Series("a", "b")
    series.run(10, terms="app=x/cpus=2", a=1, b=2)
    assert series.run(10, terms="app=x/cpus=8", a=2, b=1)[4:] == "b" * 6
    assert series.run(5, terms="app=x/cpus=2", a=1, b=2) == "a" * 5


def test_learn_avoids_where_the_program_fails():
    series = Series("a", "b")
    assert series.run(50, a=inf, b=10).count("a") == 2
    assert set(series.run(10, a=inf, b=inf)) == {"a", "b"}
    assert series.run(15, a=inf, b=10)[-8:] == "b" * 8


def test_learn_is_right_nine_times_in_ten_though_runs_are_noisy():
    right = 0
    for seed in range(40):
        series = Series("a", "b")
        series.random.seed(seed)
        right += series.run(30, jitter=0.1, a=13, b=10)[10:].count("b")
    assert right >= 0.9 * 40 * 20


def test_learn_counts_running_jobs_as_tries():
    series = Series("a")
    series.run(3, a=10)
    nodes = [*series.nodes, node("b", os="b", apps=["x", "x"])]
    assert rank("learn", "app=x", nodes, series.app_history).names[0] == "a"


def test_learn_keeps_a_job_on_nodes_of_one_kind_if_it_can():
    nodes = [node("a", os="a"), node("b1", os="b"), node("b2", os="b")]
    assert rank("learn", "app=x/num=2", nodes, AppHistory({})).names == ["b1", "b2", "a"]
    assert len(rank("learn", "app=x/num=3", nodes, AppHistory({})).names) == 3


def test_a_configuration_is_the_system_and_its_parameters_alone():
    info = {"os": "linux", "thp": "never", "os_parameters": "thp", "launcher": "none", "rack": "1"}
    assert configuration(info) == "os=linux thp=never"


@pytest.mark.parametrize("policy", ["pack", "first-fit", "learn"])
def test_sensitive_and_noisy_jobs_are_kept_apart_while_there_is_room(policy):
    rules = AppHistory(
        {"calm": COMPUTING, "loud": TALKING, "meek": COMPUTING | {"sensitive": False}}
    )
    for app, other in ("calm", "loud"), ("loud", "calm"):
        nodes = [node("a", apps=[other]), node("b")]
        names, reason, _ = rank(policy, f"app={app}", nodes, rules)
        assert names == ["b", "a"] and reason.endswith(f"kept apart from {other}")
    for app in "meek", "loud", "unknown":
        assert (
            rank("pack", f"app={app}", [node("a", apps=["loud"]), node("b")], rules).names[0] == "a"
        )


def test_an_application_that_is_said_to_be_sensitive_does_not_shun_itself():
    traits = Traits(**TALKING, sensitive=True)
    assert not traits.clashes_with(traits) and traits.clashes_with(Traits(**TALKING))


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ({"kernel_share": 30}, "'policy.apps.X.kernel_share': 30 is outside its range, 0 to 1"),
        ({"noisy": "yes"}, "expected true or false"),
        ({"paralelism": 2}, "did you mean parallelism"),
        ({"parallelism": float("nan")}, "outside its range"),
    ],
)
def test_a_bad_rule_is_refused(rule, complaint):
    with pytest.raises(ValueError, match=complaint):
        settings.check({"apps": {"X": rule}}, {})
