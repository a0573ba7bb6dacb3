"""`uem report` on the story in conftest.py, and its page in a real browser."""

import html
import re
import subprocess

import pytest

from tests.trace.readers import Paraver, table

HOSTILE = "</script><img src=x onerror=alert(1)><!--$title"


def rows(uem, by, *keys):
    uem(f"report story.jsonl --by {by} -o out.csv")
    return [" ".join(row[key] or "-" for key in keys) for row in table("out.csv")]


def rename(tmp_path, name):
    story = tmp_path / "story.jsonl"
    story.write_text(story.read_text().replace('"solve"', f'"{name}"'))


def test_the_tables_have_the_figures_worked_out_by_hand(uem):
    assert rows(uem, "job", "job", "wait", "run", "response", "slowdown") == [
        *("r.1 0 40 40 1", "r.2 5 20 25 1.25", "r.3 40 40 80 2", "r.4 - - - -")
    ]
    assert rows(uem, "user", "user", "jobs", "failed", "mean_wait", "reserved_seconds") == [
        *("ann 2 0 20 134", "bob 2 1 5 20")
    ]
    # While r.2 is coallocated, a is full and no more than that.
    assert rows(uem, "node", "node", "utilisation", "busy") == ["a 0.45 0.225", "b 0.22 0"]
    # Two of r.1's seconds were seen on no thread, and go to its CPUs as 40 to 20.
    assert rows(uem, "cpu", "node", "cpu", "jobs", "held_seconds", "cpu_seconds") == [
        *("a 0 2 50 39.3333", "a 1 2 40 5.6667", "b 0 1 4 0", "b 1 1 40 0")
    ]
    assert rows(uem, "time", "waiting", "running", "cpus_reserved")[:6] == [
        *("0 1 2", "1 1 2", "0 2 2", "1 2 2", "2 2 2", "2 1 2")
    ]
    assert rows(uem, "run", "makespan", "max_waiting", "utilisation") == ["100 2 0.335"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((it, f"'{it}") for it in ("=1+1", "+x", "-x", "@SUM(A1)", " =1", "007", "3-4", "1e5")),
        (r"\t=1", r"'\t=1"),
        (r"a,\"b\"\n=1", r'a,"b"\n=1'),
        ("größe", "größe"),
    ],
)
def test_a_name_stays_text_in_a_spreadsheet(uem, tmp_path, name, cell):
    rename(tmp_path, name)
    assert rows(uem, "job", "name")[0] == cell


def test_a_name_cannot_add_lines_to_paravers_files(uem, tmp_path):
    rename(tmp_path, r"x\n\nLEVEL CPU SIZE 9")
    uem("trace story.jsonl -o run.prv")
    assert r"job r.1 x\n\nLEVEL CPU SIZE 9" in Paraver(tmp_path / "run").labels["TASK"]


def test_two_runs_share_a_csv_file(uem):
    uem("trace story.jsonl --user bob -o bob.jsonl")
    uem("report story.jsonl bob.jsonl --by run -o both.csv")
    assert [(it["trace"], it["jobs"]) for it in table("both.csv")] == [
        *(("story.jsonl", "4"), ("bob.jsonl", "2"))
    ]


def test_a_browser_draws_two_runs_and_names_stay_text(needs_browser, uem, tmp_path):
    rename(tmp_path, HOSTILE)
    uem("trace story.jsonl --user ann -o <b>.jsonl")
    uem("report story.jsonl <b>.jsonl -o page.html")
    assert not re.search(r"https?:|url\(|@import", (tmp_path / "page.html").read_text())
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    private = [f"--user-data-dir={tmp_path}/profile", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [needs_browser, *options.split(), *private, (tmp_path / "page.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    page = dump.partition("<script id=")[0]
    assert len(re.findall(r'<canvas width="\d+"', page)) == 6  # the script sizes them last of all
    cells = [html.unescape(it) for it in re.findall(r">([^<>]*)</td>", page)]
    assert cells.count(HOSTILE) == 2 and "<b>.jsonl" not in page
    assert re.search(r'Mean wait</span><b>20 s</b><small class="worse">\+33%', page)
