"""What the command does before it has reached a server."""

import os
import signal
import subprocess
import sys
from importlib import import_module
from importlib.metadata import version

import pytest

from uemfs.cli.dispatch import COMMANDS
from uemfs.cli.syntax import Misuse, Syntax

CERT_ACTIONS = ["init", "registry", "node", "admin", "user", "list", "revoke", "show"]


@pytest.fixture
def uem(tmp_path):
    def run(*arguments, **how):
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | how
        environment = os.environ | {"UEM_ADDR": str(tmp_path / "nobody")}
        command = [sys.executable, "-m", "uemfs", *arguments]
        return subprocess.run(command, env=environment, text=True, **how)

    return run


def test_alone_it_lists_the_commands(uem):
    alone = uem()
    assert (alone.returncode, alone.stdout) == (0, uem("--help").stdout)
    assert all(f"\n  {name} " in alone.stdout for name in COMMANDS)


def test_version(uem):
    assert uem("--version").stdout == f"uem {version('uemfs')}\n"


@pytest.mark.parametrize("words", [*COMMANDS, *(f"cert {it}" for it in CERT_ACTIONS)])
def test_every_command_has_help_with_an_example(words, capfd):
    name, *action = words.split()
    command = getattr(import_module(f"uemfs.cli.{COMMANDS[name][0]}"), name)
    with pytest.raises(SystemExit, match="0"):
        command([*action, "--help"])
    usage, about, *_, options, example = capfd.readouterr().out.split("\n\n")
    assert usage.startswith(f"usage: uem {words} [OPTION...]") and about[0].isupper()
    assert options.startswith("options:\n") and options.endswith("  print this")
    assert example.startswith("example:\n  ") and f"uem {words} " in example
    assert max(map(len, f"{about}\n{options}".splitlines())) <= 88


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["stauts"], "did you mean status?"),
        (["sbatch", "x"], "did you mean submit?"),
        (["cert", "node", "a", "--dayz=3"], "(did you mean --days?); see `uem cert node --help`"),
        (["down", "now"], "'now' is one word too many"),
        (["--adr", "x"], "did you mean --addr?"),
        (["--addr"], "--addr needs a value"),
        (["run"], "COMMAND is missing"),
        (["run", "--lable", "true"], "did you mean --label?"),
        (["run", "-N2", "true"], "did you mean --on num=?"),
        (["submit", "--mem=4G", "true"], "did you mean --on mem=?"),
        (["submit", "--partition", "debug", "true"], "did you mean --on queue=?"),
        (["run", "--on", "--", "true"], "--on needs a value"),
        (["run", "--now=yes", "true"], "--now takes no value"),
        (["status", "a.1", "a.2"], "'a.2' is one word too many"),
        (["submit", "--retry", "often", "true"], "whole number"),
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


def test_options_end_at_the_first_word_of_a_command():
    syntax = Syntax("run COMMAND [ARG...]", "", {"--on TERMS": "", "--now": ""}, "", 1)
    line = ["--on", "a", "--on=b=c", "ls", "--now", "--", "--help"]
    assert syntax.parse(line) == ({"on": "a/b=c"}, ["ls", "--now", "--", "--help"])
    assert syntax.parse(["--now", "--", "-x"]) == ({"now": ""}, ["-x"])
    with pytest.raises(Misuse):
        syntax.parse(["--now", "--"])


def test_run_imports_nothing_slow():
    program = (
        "import sys; before = set(sys.modules); import uemfs.cli.run;"
        "print(*set(sys.modules) - before)"
    )
    root = os.path.dirname(os.path.dirname(sys.modules["uemfs"].__file__))
    loaded = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=root, text=True)
    assert "uemfs.client.session" in loaded.split()
    slow = {"argparse", "asyncio", "dataclasses", "json", "re", "socket", "ssl", "typing"}
    assert not slow & set(loaded.split())
