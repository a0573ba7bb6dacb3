"""`uem trace` on files: the story in conftest.py, and the simulator's runs."""

import gzip
import json
from pathlib import Path

import pytest

from harness.workloads import crowd, swf
from tests.trace.readers import Paraver, perfetto, table

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_paraver_gets_every_view(uem, tmp_path):
    uem("trace story.jsonl --format paraver -o run")
    read = Paraver(tmp_path / "run")
    assert [it[:3] for it in read.spans["r.3 again"]] == [
        (20, 40, "Waiting"),
        (40, 50, "Running"),
        (50, 60, "Waiting"),
        (60, 70, "Running"),
        (70, 75, "Stopped"),
        (75, 100, "Running"),
    ]
    assert read.spans["r.4 huge"] == [(25, 35, "Waiting", None)]
    assert read.spans["r.1 rank 0 on a: main 7"] == [(0, 40, "Thread busy", None)]
    assert read.spans["r.1 rank 0 on a: io 7/8"] == [(0, 40, "Thread asleep", None)]
    assert read.spans["b cpu 0"] == [(40, 44, "Held by a job", "b cpu 0")]
    assert read.labels["NODE"] == ["a", "b"]


def test_perfetto_shows_who_had_each_node_and_cpu(uem, tmp_path):
    uem("trace story.jsonl --view cpu,node -o run.json")
    assert perfetto(tmp_path / "run.json") == {
        "a job 1": [(0, 40, "r.1 solve"), (40, 50, "r.3 again")],
        "a job 2": [(10, 30, "r.2 post")],
        "b job 1": [(40, 44, "r.3 again"), (60, 100, "r.3 again")],
        "a cpu 0": [(0, 40, "r.1 solve"), (40, 50, "r.3 again")],
        "a cpu 1": [(0, 10, "r.1 solve"), (10, 30, "r.2 post"), (30, 40, "r.1 solve")],
        "b cpu 0": [(40, 44, "r.3 again")],
        "b cpu 1": [(60, 100, "r.3 again")],
    }


@pytest.mark.parametrize("name", ["run.prv", "run.json"])
def test_gz_packs_the_same_file(uem, tmp_path, name):
    uem(f"trace story.jsonl -o {name}.gz")
    assert (tmp_path / "run.pcf").exists() == (name == "run.prv")
    uem(f"trace story.jsonl -o {name}")
    assert gzip.decompress((tmp_path / f"{name}.gz").read_bytes()) == (tmp_path / name).read_bytes()


def test_swf_has_a_line_for_each_job(uem):
    lines = uem("trace story.jsonl --format swf -o -").splitlines()
    assert {"; MaxProcs: 4", "; UnixStartTime: 1700000000"} < {*lines}
    assert [it for it in lines if not it.startswith(";")] == [
        "1 0 0 40 2 20 -1 2 60 2 1 1 -1 1 -1 -1 -1 -1",
        "2 5 5 20 1 5 -1 1 -1 -1 0 2 -1 2 -1 -1 -1 -1",
        "3 20 40 40 1 -1 -1 1 -1 -1 1 1 -1 3 -1 -1 -1 -1",
        "4 25 -1 -1 -1 -1 -1 8 -1 -1 5 2 -1 4 -1 -1 -1 -1",
    ]


def test_a_simulated_run_exports_with_the_simulators_own_figures(uem, tmp_path):
    (tmp_path / "log.swf").write_text(swf(crowd(1, 200), 8))
    result = json.loads(uem("simulate log.swf --trace run.jsonl --json --schedule"))
    assert "simulated: log.swf, 200 jobs" in uem("trace run.jsonl -o run.prv")
    read, jobs = Paraver(tmp_path / "run"), result["schedule"]
    seconds = read.seconds()
    assert seconds["Running"] == pytest.approx(sum(it["ended"] - it["started"] for it in jobs))
    assert seconds["Waiting"] == pytest.approx(200 * result["mean_wait"])
    assert read.labels["CPU"] == [f"machine cpu {it}" for it in range(8)]
    uem("report run.jsonl --by run -o run.csv")
    for key in "mean_wait", "max_wait", "mean_bounded_slowdown", "utilisation":
        assert float(table("run.csv")[0][key]) == pytest.approx(result[key], abs=1e-4)
    uem("trace run.jsonl -o again.swf")
    for again in "again.swf", "run.jsonl --procs 8":
        assert json.loads(uem(f"simulate {again} --json"))["mean_wait"] == result["mean_wait"]


def test_a_modelled_cluster_exports_its_nodes(uem, tmp_path):
    command = f"simulate --cluster {EXAMPLES}/mos_study.toml --trace run.jsonl --json --schedule"
    jobs = json.loads(uem(command))["schedule"]
    uem("trace run.jsonl --view node -o run.json")
    rows = perfetto(tmp_path / "run.json")
    drawn = {(row.split()[0], name.split()[0]) for row in rows for _, _, name in rows[row]}
    assert drawn == {(node, it["id"]) for it in jobs for node in it["nodes"].split(",")}


def test_more_jobs_than_paraver_can_count_are_refused_with_a_remedy_that_works(uem, tmp_path):
    line = '{"format":1,"id":"r.%d","submitted":%d,"started":%d,"ended":%d.5,"num":1,"cpus":1,'
    lines = (line % (n, n, n, n) + '"nodes":["a"]}\n' for n in range(2**16))
    (tmp_path / "many").write_text("".join(lines))
    assert "--view node,cpu" in uem("trace many -o many.prv", status=1)
    assert not [*tmp_path.glob("many.*")]
    uem("trace many --view cpu -o many.prv")
    assert Paraver(tmp_path / "many").seconds() == {"Held by a job": 2**15}
    assert f"\n{2**16} r.{2**16 - 1}\n" in (tmp_path / "many.pcf").read_text()


def test_more_cpus_than_paraver_can_count_are_refused(uem, tmp_path):
    (tmp_path / "wide.swf").write_text(swf([(0, 70_000, 5, 5)], 70_000))
    uem("simulate wide.swf --trace wide.jsonl")
    assert "--view node,job" in uem("trace wide.jsonl -o wide.prv", status=1)
    uem("trace wide.jsonl --view node,job -o wide.prv")
    assert Paraver(tmp_path / "wide").seconds()["Running"] == 5


@pytest.mark.parametrize(
    ("choice", "ids"),
    [
        ("--user bob", "r.2 r.4"),
        ("--job R.1,r.3", "r.1 r.3"),
        ("--since 80s", "r.3 r.4"),
        ("--since @1700000005 --until 2023-11-14T22:13:45Z", "r.2 r.3"),
    ],
)
def test_part_of_a_run_can_be_saved(uem, choice, ids):
    uem(f"trace story.jsonl {choice} -o part.jsonl")
    uem("report part.jsonl -o part.csv")
    assert [row["job"] for row in table("part.csv")] == ids.split()


def test_a_file_may_be_packed_saved_on_windows_joined_or_cut_short(uem, tmp_path):
    text = (tmp_path / "story.jsonl").read_text()
    spoilt = "\ufeff" + text.replace("\n", "\r\n\r\n") + text + text[:40]
    (tmp_path / "story.gz").write_bytes(gzip.compress(spoilt.encode()))
    assert "damaged lines, which were left out: 1" in uem("report story.gz --by cpu -o a.csv")
    uem("report story.jsonl --by cpu -o b.csv")
    assert table("a.csv") == table("b.csv")


@pytest.mark.parametrize(
    ("text", "arguments", "status", "words"),
    [
        ("", "bad -o x.json", 1, "bad has no job"),
        ("; MaxProcs: 4\n", "bad -o x.json", 1, "uem simulate LOG --trace"),
        ('\n{"format":2}', "bad -o x.json", 1, "bad: line 2: trace format 2"),
        ('{"format":1,"id":"r.1","submitted":1e300}', "bad -o x.json", 1, "$.submitted"),
        ("", "missing -o x.json", 1, "missing: No such file"),
        ("", "story.jsonl -o story.jsonl", 1, "is what is being read"),
        (
            "",
            "story.jsonl -o x.json --user eve",
            1,
            "none of the 4 jobs of story.jsonl fits --user",
        ),
        ("", "story.jsonl -o x.json --job r.9", 1, "has no job r.9"),
        ("", "story.jsonl -o x.prv --job r.4 --view cpu", 1, "no empty trace"),
        ("", "story.jsonl -o x.json --since 10", 2, "is not a time"),
        ("", "story.jsonl -o x --format perfeto", 2, "did you mean perfetto"),
        ("", "story.jsonl -o x", 2, "give --format"),
        ("", "story.jsonl -o - --format paraver", 2, "three files"),
        ("", "story.jsonl", 2, "-o FILE is missing"),
    ],
)
def test_refusals_write_nothing(uem, tmp_path, text, arguments, status, words):
    (tmp_path / "bad").write_text(text)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert words in uem(f"trace {arguments}", status)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
