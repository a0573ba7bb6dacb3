"""`uem simulate --cluster`."""

import json
from pathlib import Path

import pytest

from harness.mos_study import STUDY, compare, study
from uemfs.cli.analysis.simulate import simulate

SMALL = """
[nodes.fast]
cpus = 4
tags = { chip = "new" }
[nodes.slow]
cpus = 4
[apps.x]
time = "100s"
factors = { "chip=new" = 0.5 }
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    def run(text, *options):
        Path("cluster.toml").write_text(text)
        assert simulate(["--cluster=cluster.toml", "--json", "--schedule", *options]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    return run


def spans(result):
    return [(job["nodes"], job["started"], job["ended"]) for job in result["schedule"]]


@pytest.mark.parametrize("mos_nodes", range(5))
def test_in_the_model_match_is_as_good_as_exhaustive_search(mos_nodes):
    times = compare(study(mos_nodes))
    for app, best in times["exhaustive"].items():
        assert best <= times["match"][app] <= 1.01 * best
    losses = [times["first-fit"][app] / times["exhaustive"][app] for app in ("hpcg", "hpl")]
    assert losses == pytest.approx([1.10, 1.03] if mos_nodes >= 2 else [1, 1])


def test_match_needs_its_earlier_runs(run):
    assert run(STUDY.read_text(), "--policy=match")["apps"]["hpcg"] == pytest.approx(1100)
    assert run(STUDY.read_text(), "--policy=match", "--rounds=2")["apps"]["hpcg"] == 1000


def test_run_time_depends_on_the_slowest_node_and_ends_at_the_limit(run):
    jobs = "".join(
        f'[[jobs]]\nterms = "app=x/cpus=4/{terms}"\n'
        for terms in ("num=1", "num=2", "name=slow/time=30s", "num=3")
    )
    result = run(SMALL + jobs, "--policy=first-fit")
    assert spans(result) == [("fast", 0, 50), ("slow", 0, 30), ("fast,slow", 50, 150)]
    assert (result["skipped"], result["model"]) == (1, True)
    assert spans(run(SMALL + jobs, "--discipline=fcfs"))[2] == ("slow", 150, 180)


def test_a_factor_that_no_node_satisfies_is_noted(run):
    text = SMALL + '[[jobs]]\nterms = "app=x"'
    assert run(text)["notes"] == []
    assert "no node satisfies chip=nwe" in run(text.replace("chip=new", "chip=nwe"))["notes"][0]


def test_exhaustive_search_sees_what_a_greedy_choice_misses(run):
    jobs = '[[jobs]]\nterms = "cpus=4"\ntime = "100s"\n[[jobs]]\nterms = "app=x/cpus=4"\n'
    assert run(SMALL + jobs, "--policy=first-fit")["mean_turnaround"] == 100
    assert run(SMALL + jobs, "--policy=exhaustive")["mean_turnaround"] == 75


def test_learn_and_a_sites_own_policy_run_in_the_model(run):
    jobs = '[[jobs]]\nterms = "app=x"\ncount = 10\nevery = "1h"\n'
    nodes = SMALL.replace('{ chip = "new" }', '{ chip = "new", os = "other", price = 2 }')
    assert run(nodes + jobs, "--policy=learn")["mean_run"] == 60
    price = Path(__file__).parents[2] / "examples/price.py"
    Path("site.toml").write_text(f'[policy]\nplace = "price"\nmodules.price = "{price}"')
    assert run(nodes + jobs, "--config=site.toml")["mean_run"] == 50


def test_the_jobs_may_come_from_a_log(run):
    Path("a.swf").write_text("1 5 -1 100 6 -1 -1 6 200 -1 1 1 1 -1 -1 -1 -1 -1\n")
    assert spans(run(SMALL, "a.swf")) == [("fast,slow", 5, 105)]
    line = {"format": 1, "id": "r.1", "submitted": 0, "started": 1, "ended": 11, "num": 1}
    Path("history").write_text(json.dumps(line | {"cpus": 1, "terms": "app=x/chip=new"}))
    assert spans(run(SMALL, "history")) == [("fast", 0, 5)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "it needs 1 to 10000 nodes"),
        ("format = 2", "upgrade it"),
        ("[nodes.a]\ncpu = 4", ":2: unknown key 'nodes.a.cpu'; did you mean cpus"),
        ("[nodes.a]\ncount = 99999999", "it needs 1 to 10000 nodes"),
        ("[nodes.a]\ncount = 1\n[nodes.a1]", "two nodes would be named a1"),
        ("[nodes.a]\nlauncher = 'yod'\ntags.lwkcpus = 8", "must exceed lwkcpus"),
        (SMALL, "there are no jobs"),
        (SMALL + "[jobs]\nterms = 'app=x'", "each begun by"),
        (SMALL + "[[jobs]]\nterms = 'app=y'", "there is no table"),
        (SMALL + "[[jobs]]\nterms = 'num=0'", r":11: 'jobs\[1\].terms': bad term"),
        (SMALL + "[[jobs]]\ntime = 5", "is ambiguous"),
        (SMALL + "[[jobs]]\nterms = 'app=x/num=9'", "could run none"),
        (SMALL.replace("0.5", "'half'"), "'half' is not a number"),
        (SMALL + "[[jobs]]\nterms = 'app=x'\ncount = 30\nevery = '1h'", "use fewer jobs"),
    ],
)
def test_a_bad_model_is_refused(run, text, complaint):
    with pytest.raises(OSError, match=complaint):
        run(text, "--policy=exhaustive")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return cluster.nodes[0].info['price']", r"KeyError: 'price' \(.*own\.py, line 3\)"),
        (
            "return sorted(cluster.nodes, key=id)",
            r"must return Proposal\(nodes, reason\), not list",
        ),
        ("return Proposal(['fast'], '')", "list of the objects in cluster.nodes"),
        ("return Proposal(cluster.nodes[0], '')", "list of the objects in cluster.nodes"),
        ("return Proposal([], 'too dear')", r"proposes 0 of the 1 nodes .* \(too dear\)"),
    ],
)
def test_the_usual_mistakes_in_a_policy_are_named(run, body, complaint):
    head = "from uemfs.policies.placement import Proposal\ndef place(request, cluster, now):"
    Path("own.py").write_text(f"{head}\n    {body}\n")
    with pytest.raises(OSError, match=complaint):
        run(SMALL + "[[jobs]]\nterms = 'app=x'", "--policy=own.py")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [("pass", r"calls machine\.start\(job\)"), ("1 / 0", r"discipline own failed: .*line 1\)")],
)
def test_the_usual_mistakes_in_a_discipline_are_named(run, body, complaint):
    Path("own.py").write_text(f"def decide(*_): {body}")
    with pytest.raises(OSError, match=complaint):
        run(SMALL + "[[jobs]]\nterms = 'app=x'", "--discipline=own.py")
