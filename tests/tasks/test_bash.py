"""Lines that people write for bash, in task lists and in `uem map`."""

import subprocess
from contextlib import closing

import pytest

from tests.tasks.lists import begin, statuses
from uemfs.jobs.tasks.ledger import TaskLedger
from uemfs.jobs.tasks.store import TaskStore
from uemfs.node.shepherd.engine import shell
from uemfs.node.shepherd.engine.shell import Shell, bashism

FUNCTIONS = {"BASH_FUNC_greet%%": '() { echo "hello $1"\n}', "BASH_FUNC_cat%%": "() { echo mine\n}"}


def test_a_list_is_run_by_bash_with_its_lines_joined(cluster, tmp_path):
    lines = ["sh -c 'echo done; exit 3' &> log", "echo {1..2} \\", "  --flag &&", "  echo b", "-x"]
    job = begin(cluster, lines, f"dir {tmp_path}", on="cpus=1")
    assert statuses(cluster, job) == [3, 0, 127]
    assert (tmp_path / "log").read_text() == "done\n"
    assert cluster.read(f"proc/{job}/stdout") == "1 2 --flag\nb\n"


def test_a_list_that_ends_inside_a_command_fails(cluster, tmp_path):
    job = begin(cluster, ["true", f"touch {tmp_path}/half \\"])
    assert (cluster.wait(job), list(tmp_path.iterdir())) == (1, [])
    assert "next line" in cluster.info(f"proc/{job}")["reason"]


def test_a_list_that_was_stored_with_its_lines_apart_keeps_its_indexes(tmp_path):
    with closing(TaskLedger(TaskStore(tmp_path / "db"))) as ledger:
        ledger.progress.joins_lines = False
        ledger.append(b"a \\\nb\nc\n")
    with closing(TaskLedger(TaskStore(tmp_path / "db"))) as ledger:
        assert (ledger.progress.total, ledger.command(2)) == (3, b"c")


@pytest.mark.parametrize(
    ("arguments", "text", "printed"),
    [
        (["greet"], "a\nit's\n", "hello a\nhello it's\n"),
        (["bash", "-c", "greet {}"], "it's\n", "hello it's\n"),
        ([], "greet a\ncat /dev/null\nexec cat /dev/null\n", "hello a\nmine\n"),
        (["type", "-t"], "greet\n", "function\n"),
        ([], "echo a \\\r\n  b\r\n\r\necho c \\\n\necho d", "a b\nc\nd\n"),
        (["echo", "{#}.{%}", "{2}{1}", ":::", "a", "b", ":::", "x"], "", "1.1 xa\n2.1 xb\n"),
        (["--reduce", "[[ a ]] && tac", "echo $(({} + 1))"], "1\n2\n", "3\n2\n"),
    ],
    ids=range(7),
)
def test_map(cluster, arguments, text, printed):
    assert cluster.uem("map", "-j1", *arguments, input=text, env=FUNCTIONS).stdout == printed


def test_map_runs_no_half_of_a_command(cluster):
    done = cluster.uem("map", input="echo whole\necho half \\\n", status=1)
    assert (done.stdout, "line 2 asks for a next line" in done.stderr) == ("whole\n", True)


def test_bash_reads_no_startup_file_under_ssh(tmp_path):
    (tmp_path / ".bashrc").write_text("echo read")
    environment = {b"HOME": bytes(tmp_path), b"SSH_CLIENT": b"192.0.2.1 1 22"}
    assert subprocess.check_output(Shell(environment).command(b":"), env=environment) == b""


@pytest.mark.parametrize(
    "line",
    [
        "work &> log",
        "work&>>log",
        'echo "$(work &> log)"',
        "eval 'work &> log'",
        "if [[ -e a ]]; then work; fi",
        "((n > 3)); work",
        "touch a{1..3}",
        "touch a.{c,h}",
        "printf $'a\\n'",
        'work "--seed=$RANDOM"',
        "source env.sh; work",
        "A=1 greet x; work",
        "[ a == a ] && work; :",
        "a+=b; work",
        "set -euo pipefail; work",
        "echo -e 'a\\tb'",
        'echo "${a/b/c}" | cat',
        "echo ${a:1} | cat",
    ],
)
def test_without_bash_a_line_that_needs_it_is_refused(line, monkeypatch):
    monkeypatch.setattr(shell, "_find_bash", lambda path: b"")
    with pytest.raises(OSError, match="needs bash"):
        Shell({b"BASH_FUNC_greet%%": b"() { :; }"}).command(line.encode())


@pytest.mark.parametrize(
    "line",
    [
        "work > log 2>&1 && echo 'a &> b' \"c &> d\" \\&> e # &>",
        'echo $((1 + (2))) $(((1) * 2)) ${a:-b,c} ${a%.*} ${#a} "${@}"',
        "awk '{print $1,$2}' a | grep 'b$' | grep \"c$\" | { cat; }",
        "find . -exec echo source {} +",
        "export uem_0='$(x) &>'; eval 'echo \"${uem_0}\"'",
    ],
)
def test_without_bash_other_lines_go_to_sh(line):
    assert bashism(line.encode()) == b""
