"""ps and nodes; ls, cat and write."""

import json
import os

import pytest


def table(text):
    header, *rows = text.splitlines()
    keys = header.split()
    return [dict(zip(keys, row.split(None, len(keys) - 1), strict=True)) for row in rows]


def test_nodes(cluster):
    cluster.start(on="name=c/cpus=3")
    rows = table(cluster.uem("nodes").stdout)
    assert [(row["NAME"], row["STATE"], row["CPUS"]) for row in rows] == [
        ("a", "up", "4/4"),
        ("b", "up", "4/4"),
        ("c", "up", "1/4"),
        ("d", "up", "4/4"),
    ]
    assert {"os=mos", "lwkcpus=8"} <= set(rows[2]["TAGS"].split())
    matches = json.loads(cluster.uem("nodes", "--json", "os=mos", "lwkcpus=12").stdout)
    assert [node["name"] for node in matches] == ["a", "b"]
    assert table(cluster.uem("nodes", "os=plan9").stdout) == []


def test_ps_shows_users_text_as_text(cluster):
    ended = cluster.start("tag name=listed", "exec false", on="name=d")
    running = cluster.start('["tag", "name=\\u001b[2J"]', '["sh", "cat\\n: \\u0007"]', on="num=2")
    cluster.wait(ended)
    printed = cluster.uem("ps").stdout
    rows = {row["ID"]: row for row in table(printed)}
    assert [rows[ended][key] for key in ("STATE", "EXIT", "NODES")] == ["failed", "1", "d"]
    assert (rows[running]["STATE"], rows[running]["NAME"]) == ("running", "\\x1b[2J")
    assert printed.replace("\n", "").isprintable()
    assert [job["id"] for job in json.loads(cluster.uem("ps", "--json", "name=listed").stdout)] == [
        ended
    ]
    assert rows.keys() <= {row["ID"] for row in table(cluster.uem("ps", "--all").stdout)}


def test_ls(cluster):
    assert cluster.uem("ls", "nodes").stdout == "a\nb\nc\nd\n"
    assert cluster.uem("ls", "/nodes/a/info").stdout == "nodes/a/info\n"
    listed = json.loads(cluster.uem("ls", "--json").stdout)
    assert {"name": "cloud", "type": "directory"} in listed
    assert {"name": "clone", "type": "file"} in listed


def test_a_session_with_cat_and_write(cluster):
    job = "proc/" + cluster.uem("cat", "cloud/name=c/clone").stdout.strip()
    cluster.uem("write", f"{job}/ctl", "env 'A=one word'")
    cluster.uem("write", f"{job}/ctl", "exec", "sh", "-c", 'echo "$A"; pwd; cat')
    cluster.uem("write", "--append", f"{job}/stdin", "two", "words")
    cluster.uem("write", f"{job}/stdin", input="piped\n")
    rooted = {"env": {"UEM_ROOT": "/some/mount"}}
    printed = cluster.uem("cat", f"/some/mount/{job}/stdout", f"{job}/wait", **rooted).stdout
    assert printed == f"one word\n{cluster.scratch}\ntwo words\npiped\n0\n"


def test_writing_to_a_clone_runs_the_command(cluster, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    cluster.uem("write", "clone", "sh echo ran > pipe", cwd=tmp_path)
    assert (tmp_path / "pipe").read_text() == "ran\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ls", "nodes/zed"], "zed"),
        (["ls", "cloud/os=plan9"], "os=plan9"),
        (["cat", "nodes/a/nothing"], "nothing"),
        (["cat", "nodes"], "directory"),
        (["write", "info", "x"], "info"),
        (["write", "ctl", "tga", "a=b"], "tag"),
        (["nodes", "name~("], "name~("),
        (["ps", "mem=4Q"], "4Q"),
    ],
)
def test_a_refusal_is_one_line_with_its_cause(cluster, arguments, cause):
    done = cluster.uem(*arguments, status=1)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert cause in done.stderr


def test_writing_to_an_input_that_has_ended_says_so(cluster):
    job = cluster.start("eof")
    refused = cluster.uem("write", f"proc/{job}/stdin", input="late\n", status=1)
    assert "has ended" in refused.stderr


def test_a_name_or_an_id_is_a_term_too(cluster):
    job, _ = cluster.start(), cluster.start()
    assert [row["NAME"] for row in table(cluster.uem("nodes", "b").stdout)] == ["b"]
    assert [row["ID"] for row in table(cluster.uem("ps", job).stdout)] == [job]


def test_a_command_that_succeeds_adds_no_error(cluster):
    before = cluster.read("errors")
    for line in ("ps", "ps name=none", "nodes os=none", "top --once", "top --once name=none"):
        cluster.uem(*line.split())
    job = cluster.uem("submit", "true").stdout.strip()
    for line in (f"wait {job}", f"status {job}", f"logs {job}", "run cat", "map true"):
        cluster.uem(*line.split(), input="x\n")
    assert cluster.read("errors") == before
    assert ".query" not in cluster.ls("proc")


@pytest.mark.parametrize(
    "line",
    [
        "report -o report.html",
        "report -o wait/report.html",
        "trace --format paraver -o run",
        "simulate $SCRATCH/one.swf --trace run.jsonl",
        "tune $SCRATCH/one.swf --metric utilisation -o best.toml",
        "map -o out echo",
        "map --failures out echo",
        "map --resume out echo",
        "cert init",
        "cert user alice --out alice.pem",
        "up --dir cluster -- true",
    ],
)
def test_no_command_makes_a_file_in_the_tree(cluster, line):
    (cluster.scratch / "one.swf").write_text("1 0 -1 9 1 -1 -1 1 9 -1 1 1 1 -1 -1 -1 -1 -1\n")
    printed = cluster.sh(f"uem run true; uem {line}", status=1)
    assert "files cannot be made in the cluster's tree" in printed
