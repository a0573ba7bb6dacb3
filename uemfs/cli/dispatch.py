"""The table of subcommands. Each one's module is imported only when it is used."""

import errno
import gc
import os
import sys
from signal import SIGINT, SIGPIPE

from uemfs.cli import signals
from uemfs.cli.streams import STDOUT, complain, confirm, ensure_open, show, write_error
from uemfs.cli.syntax import MISUSED, Misuse, suggestion
from uemfs.client.caller import undo_locale_coercion

# name: (module, summary). The module has a function of that name, which takes the
# arguments and returns the exit status, or minus the signal to die by.
COMMANDS = {
    "up": ("admin.cluster", "start a cluster on this machine"),
    "down": ("admin.cluster", "stop that cluster"),
    "run": ("run", "run a command on the cluster as if it ran here"),
    "submit": ("batch", "queue a command and print its job id"),
    "status": ("batch", "show the state of a job"),
    "wait": ("batch", "wait for jobs to end"),
    "logs": ("batch", "print a job's output"),
    "kill": ("batch", "end jobs"),
    "map": ("mapping.command", "run a task for each line of standard input"),
    "push": ("push", "spread a pipeline over the cluster"),
    "ps": ("listings", "list jobs"),
    "nodes": ("listings", "list nodes"),
    "top": ("live.command", "watch nodes and jobs live"),
    "ls": ("files", "list a directory of the tree"),
    "cat": ("files", "print a file of the tree"),
    "write": ("files", "write to a file of the tree"),
    "mount": ("admin.mount", "show the tree through FUSE"),
    "node": ("admin.daemons", "run a node daemon"),
    "registry": ("admin.daemons", "run a registry daemon"),
    "cert": ("admin.cert", "make and revoke certificates"),
    "simulate": ("analysis.simulate", "replay a workload log under a queue discipline"),
    "tune": ("analysis.tune", "search for a discipline's best parameters"),
    "trace": ("analysis.trace", "export the history for Paraver or Perfetto, or as SWF"),
    "report": ("analysis.report", "sum the history up in a web page or a table"),
    "completion": ("completion", "set up your shell to complete these commands"),
}

# What is typed out of habit, and ours for it.
_HABITS = {"srun": "run", "sbatch": "submit", "squeue": "ps", "sinfo": "nodes", "sacct": "report"}
_HABITS |= {"scancel": "kill", "cancel": "kill", "jobs": "ps", "start": "up", "stop": "down"}

_HELP = """\
usage: uem [--addr ADDRESS] COMMAND [ARG...]

Run jobs on a cluster that looks like a file tree.

commands:
{commands}

options:
  --addr ADDRESS  the server: a socket's path or HOST:PORT (default: UEM_ADDR,
                  then this machine's, then one that Zeroconf finds)
  --version       print the version
  -h, --help      print this; `uem COMMAND --help` describes a command

example:
  uem up --nodes 2 -- uem run --on num=2 -- uname -n"""


def run_command() -> int:
    ensure_open()
    undo_locale_coercion()
    try:
        signals.raise_on_ctrl_c()
        status = _dispatch()
        signals.restore()  # or Ctrl-C during Python's exit would give a traceback
    except KeyboardInterrupt as interrupt:
        status = -(interrupt.number if isinstance(interrupt, signals.Signalled) else SIGINT)
    if status < 0:
        signals.die(-status)
    gc.freeze()  # or Python's exit would spend 5 ms looking for garbage
    return status


def _dispatch() -> int:
    speaker = "uem"
    try:
        name, *arguments = _without_addr(sys.argv[1:]) or ["--help"]
        if name == "help" and arguments:
            name, arguments = arguments[0], ["--help"]
        if name not in COMMANDS:
            return _describe(name)
        speaker = f"uem {name}"
        status = getattr(_load(COMMANDS[name][0]), name)(arguments)
        _flush()
        if name == "run" and status >= 0:
            os._exit(status)  # it has nothing left to close, and Python's exit takes 2 ms
        return int(status)
    except Misuse as misuse:
        complain(speaker, f"{misuse}; see `{speaker} --help`")
        return MISUSED
    except OSError as error:
        if error.strerror == os.strerror(errno.EPIPE):  # our own output: a server gives a sentence
            return -SIGPIPE
        complain(speaker, error)
        return 1


def _load(module: str) -> object:
    gc.disable()  # importing makes many objects, and next to no garbage
    try:
        return __import__(f"uemfs.cli.{module}", fromlist=["__name__"])  # importlib is slow
    finally:
        gc.freeze()
        gc.enable()


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        sys.stdout = None  # or Python's last flush complains too
        raise write_error(error, STDOUT) from None
    confirm()


def _without_addr(arguments: list[str]) -> list[str]:
    """Move a leading --addr into the environment, where every command looks."""
    while arguments and arguments[0].partition("=")[0] == "--addr":
        _, joined, value = arguments.pop(0).partition("=")
        if not joined and arguments:
            value = arguments.pop(0)
        if not value:
            raise Misuse("--addr needs a value: ADDRESS")
        os.environ["UEM_ADDR"] = value
    return arguments


def _describe(word: str) -> int:
    if word in ("--help", "-h", "help"):
        lines = (f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items())
        show(_HELP.format(commands="\n".join(lines)))
    elif word == "--version":
        from importlib.metadata import version

        show(f"uem {version('uemfs')}")
    elif word.startswith("-"):
        known = ["--addr", "--help", "--version"]
        raise Misuse(f"there is no option {word} before the command{suggestion(word, known)}")
    else:
        hint = suggestion(_HABITS.get(word, word), list(COMMANDS))
        raise Misuse(f"there is no command {word!r}{hint}")
    return 0
