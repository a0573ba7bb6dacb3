"""`uem run`. It is started once for every job, so it imports little."""

import os
import threading

from uemfs.cli.attached import AttachedJob, input_is_empty
from uemfs.cli.streams import complain
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.client.address import find
from uemfs.client.caller import own_directory
from uemfs.client.job import Job, hold, let_go, remark, shortfall, start, verdict, with_files
from uemfs.client.session import Session

QUIET_WAIT_S = 1.0

_NAME = "uem run"
_FLAGS = ("label", "failfast", "mpi", "malleable")
_SYNTAX = Syntax(
    "run COMMAND [ARG...]",
    "Run a command on the cluster as if it ran here: in this directory, with this\n"
    "environment and these standard streams. Signals are passed on, a second Ctrl-C\n"
    "kills it, and its exit status becomes ours.",
    {
        "--on TERMS": "what it needs, such as os=mos/cpus=4/num=2 (default: one CPU)",
        "--name NAME": "a name for `uem ps` and for queries",
        "--now": "fail if the nodes are not free, instead of waiting",
        "--label": "lead each line of output with its member's rank",
        "--failfast": "end all members as soon as one fails",
        "--procs N": "start N members on each node (default: 1)",
        "--threads N": "give each member N of the CPUs, and say so in OMP_NUM_THREADS",
        "--mpi": "start the members as the ranks of an MPICH program",
        "--malleable": "let other jobs use the CPUs that it leaves idle",
        "--pty": "give it a terminal, for a shell or an editor",
        "--export": "let it see this directory, live, on nodes that do not share it",
        "--stage": "copy the program to the nodes, and choose those that can run it",
        "--with PATHS": "copy these files or directories too, with colons between them",
    },
    "uem run --on num=2 -- uname -n",
    verbatim_from=1,
)


def run(arguments: list[str]) -> int:
    options, argv = _SYNTAX.parse(arguments)
    terms = _with_cpus(options.get("on", ""), options)
    has_input = "pty" in options or not input_is_empty()
    settings = [["transient"]] + [[verb] for verb in _FLAGS if verb in options]
    settings += [[verb, options[verb]] for verb in ("procs", "threads") if verb in options]
    if "name" in options:
        settings.append(["tag", f"name={options['name']}"])
    if "pty" in options:
        from uemfs.cli.terminal import pty_command

        settings.append(pty_command())
    if not has_input:
        settings.append(["stdin", os.devnull])
    staged = [path for path in options.get("with", "").split(":") if path]
    if "stage" in options:
        from uemfs.export.caller.programs import locate

        argv[0] = locate(argv[0])
        staged.insert(0, argv[0])
    terms, files = with_files(argv, terms, [_here()] if "export" in options else [], staged)

    session = Session(find(options.get("addr")))
    with hold(session, "cloud", terms) if "now" in options else await_turn(session, terms) as job:
        try:
            start(job, argv, [*settings, *files])
        except OSError as error:
            return _failure_to_start(job, error)
        attendant = AttachedJob(job)
        attend = attendant.attend_with_terminal if "pty" in options else attendant.attend
        status = attend(has_input)
        if reason := remark(attendant.info):
            complain(_NAME, reason)
        if status >= 0:  # or it may still be running
            let_go(job)
        return status


def _here() -> str:
    if directory := own_directory():
        return directory
    raise Misuse("--export shows the current directory, and this one is in the cluster's own tree")


def _with_cpus(terms: str, options: dict[str, str]) -> str:
    """Enough for --procs and --threads, unless the terms say how many."""
    cpus = 1
    for name in "procs", "threads":
        count = options.get(name, "1")
        if not (count.isascii() and count.isdigit() and 0 < len(count.lstrip("0")) < 7):
            raise Misuse(f"--{name} takes a whole number from 1, not {count!r}")
        cpus *= int(count)
    is_said = "/cpus=" in f"/{terms.lower()}"
    return terms if is_said or cpus == 1 else f"{terms}/cpus={cpus}"


def await_turn(session: Session, terms: str, speaker: str = _NAME) -> Job:
    def explain() -> None:
        try:
            cause = _cause_of_wait(session, terms)
        except OSError:
            return  # whatever it is, the waiting thread hears of it too
        if not notice.finished.is_set():  # or the server was only slow
            complain(speaker, cause)

    notice = threading.Timer(QUIET_WAIT_S, explain)
    notice.daemon = True
    notice.start()
    try:
        return hold(session, "wait", terms)
    finally:
        notice.cancel()


def _cause_of_wait(session: Session, terms: str) -> str:
    if short := shortfall(session, terms):
        return f"waiting for a node to join, since {short}"
    return f"waiting for nodes ({verdict(session, terms)})"


def _failure_to_start(job: Job, error: OSError) -> int:
    """The job's 126 or 127 if the program was at fault; any other error is our own."""
    status = job.info().get("exit")
    if not status:
        raise error
    complain(_NAME, error)
    return int(status)
