"""What the command does before it has reached a server."""

import os
import re
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from uemfs.cli.dispatch import COMMANDS
from uemfs.cli.dispatch import uem as UEM
from uemfs.cli.parser import Misuse

CERT_ACTIONS = ["init", "registry", "node", "admin", "user", "list", "revoke", "show"]


@pytest.fixture
def uem(tmp_path):
    def run(*arguments, **how):
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | how
        environment = os.environ | {"UEM_ADDR": str(tmp_path / "nobody")}
        command = [sys.executable, "-m", "uemfs", *arguments]
        return subprocess.run(command, env=environment, text=True, **how)

    return run


def command_of(words):
    command = UEM
    for word in words.split():
        command = command.load(word)
    return command


def test_alone_it_lists_the_commands(uem):
    alone = uem()
    assert (alone.returncode, alone.stdout) == (0, uem("--help").stdout)
    assert all(f"\n  {name} " in alone.stdout for name in COMMANDS)


def test_version(uem):
    assert uem("--version").stdout == f"uem {version('uemfs')}\n"


@pytest.mark.parametrize("words", [*COMMANDS, *(f"cert {it}" for it in CERT_ACTIONS)])
def test_every_command_has_help_with_an_example(words, capfd):
    assert command_of(words)(["--help"]) == 0
    usage, about, *_, options, example = capfd.readouterr().out.split("\n\n")
    assert usage.startswith(f"usage: uem {words} [OPTION...]") and about[0].isupper()
    assert options.startswith("options:\n") and options.endswith("  print this")
    assert example.startswith("example:\n  ") and f"uem {words} " in example
    assert max(map(len, f"{about}\n{options}".splitlines())) <= 88


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stauts"], "did you mean status?"),
        (["sbatch", "x"], "did you mean batch?"),
        (["cert", "node", "a", "--dayz=3"], "(did you mean --days?); see `uem cert node --help`"),
        (["down", "now"], "'now' is one word too many"),
        (["--adr", "x"], "did you mean --addr?"),
        (["--addr"], "--addr needs a value"),
        (["run"], "COMMAND is missing"),
        (["run", "--lable", "true"], "did you mean --label?"),
        (["run", "-N2", "true"], "did you mean --on num=?"),
        (["run", "-=x", "true"], "there is no option -"),
        (["submit", "--mem=4G", "true"], "did you mean --on mem=?"),
        (["submit", "--partition", "debug", "true"], "did you mean --on queue=?"),
        (["run", "--on", "--", "true"], "--on needs a value"),
        (["run", "--now=yes", "true"], "--now takes no value"),
        (["status", "a.1", "a.2"], "'a.2' is one word too many"),
        (["submit", "--retry", "often", "true"], "whole number"),
        (["tune", "log"], "--metric KEY is missing"),
        (["node", "--confg", "x"], "did you mean --config?"),
        (["map", "-kj"], "-j needs a value: N"),
        (["map", "-keep"], "there is no option -keep;"),
        (["ps", "--\x1b[2J"], "--\\x1b[2J"),
    ],
)
def test_misuse_is_one_line(uem, arguments, cause):
    done = uem(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_addr_goes_before_or_after_the_command(uem, tmp_path):
    there = str(tmp_path / "there")
    for arguments in (["--addr", there, "ps"], ["ps", f"--addr={there}"]):
        done = uem(*arguments)
        assert done.returncode == 1
        assert f"no server answers at {there}" in done.stderr
        assert "uem up" in done.stderr


def test_a_closed_pipe_is_silent(uem):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        done = uem("--help", stdout=pipe)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, "")


def test_a_full_disk_is_reported(uem):
    with open("/dev/full", "w") as full:
        done = uem("--help", stdout=full)
    assert (done.returncode, done.stderr) == (1, "uem: standard output: No space left on device\n")


@pytest.mark.parametrize(
    ("line", "expected", "operands"),
    [
        ("run --on a --on=b=c ls --now -- -h", {"on": "a/b=c", "now": False}, "ls --now -- -h"),
        ("run --now --with a --with b -- -x", {"now": True, "with": "a:b"}, "-x"),
        ("map -j8 -0k -n=2 --retry 0", {"procs": 8, "null": True, "batch": 2, "retry": 0}, ""),
        ("map -0kj 8 x", {"procs": 8, "null": True}, "x"),
        ("map --colsep -+ --reduce=-- x", {"colsep": b"-+", "reduce": "--"}, "x"),
        (
            "push -t, -k0 script -d -- -t=",
            {"delimiter": ",", "key": 0, "detach": True},
            "script -t=",
        ),
        ("push -t=", {"delimiter": "="}, ""),
        ("kill a.1 -HUP a.2", {"signal": "HUP"}, "a.1 a.2"),
        ("kill -9 a.1", {"signal": "9"}, "a.1"),
        ("write ctl -a exec ls -a", {"append": True}, "ctl exec ls -a"),
        ("trace - -o - --format SWF", {"output": "-", "format": "swf"}, "-"),
        ("up --slurm --nodes 2 --racks 1 ls --ssh", {"slurm": ["", "--nodes", "2"]}, "ls --ssh"),
        ("up --ssh=a -p 22 --nodes 2 -- ls", {"ssh": ["a", "-p", "22"], "nodes": 2}, "ls"),
    ],
)
def test_forms(line, expected, operands):
    name, *words = line.split()
    options, found = command_of(name).parse(words)
    assert ({key: getattr(options, key) for key in expected}, found) == (expected, operands.split())


def test_options_go_on_top_of_earlier_ones():
    submit = command_of("submit")
    earlier, _ = submit.parse(["--on", "a", "--name", "x", "--retry", "1", "true"])
    options, _ = submit.parse(["--on", "b", "--name", "y", "true"], earlier)
    assert (options.on, options.name, options.retry) == ("a/b", "y", 1)
    with pytest.raises(Misuse):
        submit.parse(["--help"])


def test_the_reference_agrees_with_the_parsers():
    page = (Path(__file__).parents[2] / "docs/reference/command.md").read_text()
    rows = dict(re.findall(r"^\| `uem (\w+)(.*?)`", page, re.MULTILINE))
    assert set(rows) == set(COMMANDS)
    of_run = re.findall(r"^\| (`--.*?) \|", page, re.MULTILINE)
    rows["run"] = rows["run"].replace("[OPTION…]", " ".join(of_run))
    for name, usage in rows.items():
        command = command_of(name)
        named = {command.by_spelling[it].name for it in re.findall(r"(?<![\w-])--?\w[\w-]*", usage)}
        if "[OPTION…]" not in usage:
            assert named | {"--addr", "--help"} == {"--addr", *(it.name for it in command.options)}


def test_run_imports_nothing_slow():
    program = (
        "import sys; before = set(sys.modules); import uemfs.cli.dispatch, uemfs.cli.run;"
        "uemfs.cli.run.run.parse(['--on', 'num=2', 'true']);"
        "print(*set(sys.modules) - before)"
    )
    root = os.path.dirname(os.path.dirname(sys.modules["uemfs"].__file__))
    loaded = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=root, text=True)
    assert "uemfs.client.session" in loaded.split()
    slow = set("argparse asyncio dataclasses gettext json shutil signal socket ssl typing".split())  # noqa: SIM905
    assert not slow & set(loaded.split())
