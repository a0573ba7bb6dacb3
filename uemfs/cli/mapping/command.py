"""`uem map`: a task list made from standard input."""

import errno
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from typing import IO

from uemfs.cli.mapping.collector import Collector
from uemfs.cli.mapping.failures import Failures
from uemfs.cli.mapping.journal import Journal
from uemfs.cli.mapping.plan import Plan
from uemfs.cli.mapping.progress import Bar
from uemfs.cli.mapping.template import Template, inputs_in
from uemfs.cli.outputs import refuse_in_tree
from uemfs.cli.run import await_turn
from uemfs.cli.streams import STDERR, STDIN, STDOUT, complain, copy, read_input
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.client.address import find
from uemfs.client.background import in_background
from uemfs.client.job import Job, send
from uemfs.client.session import Session
from uemfs.client.text import command
from uemfs.model.outcome import SIGNALLED
from uemfs.model.units import parse_count, parse_duration

_FILES = "resume", "output", "failures"  # the options that name one to write
_NAME = "uem map"
_SYNTAX = Syntax(
    "map [COMMAND...]",
    "Run one task for each line of standard input. In COMMAND, {} stands for the line,\n"
    "which otherwise comes last; {.} {/} {//} {/.} are it without its extension, its\n"
    "base name, its directory, and its base name without extension. With no COMMAND\n"
    "the lines are shell commands. The exit status is 1 if any task failed.",
    {
        "--on TERMS": "the allocation, such as num=4/cpus=8 (default: one whole node)",
        "-j, --procs N": "tasks at a time on each node (default: one for each CPU)",
        "--threads N": "CPUs for each task",
        "-0, --null": "inputs end with NUL, as from `find -print0`",
        "-k, --keep-order": "print output in the order of the input, not as tasks end",
        "-n, --batch N": "give each task up to N inputs",
        "--reduce COMMAND": "pipe all output, in input order, to this shell command here",
        "--resume FILE": "note finished tasks in FILE, and skip those that it has",
        "-o, --output FILE": "in the end, put there the output of each task that has succeeded,"
        " in this run or in those that it resumes: once, and in input order",
        "--failures FILE": "list every failed task there, with the reason",
        "--retry N": "run a task that fails or is lost up to N more times",
        "--tasktime DURATION": "end each task after this long, as in 90s or 10m",
        "--failfast": "end all tasks as soon as one fails",
        "--progress": "show progress even if standard error is no terminal",
        "-q, --quiet": "show no progress",
    },
    "find . -name '*.log' -print0 | uem map -0 --on num=4/cpus=all -- gzip {}\n"
    "nohup uem map --resume journal -o results --failures failed ./solve <inputs &",
    verbatim_from=1,
)


def map(arguments: list[str]) -> int:
    options, words = _SYNTAX.parse(arguments)
    _check(options, words)
    template = Template([os.fsencode(word) for word in words], _count(options, "batch"))
    session = Session(find(options.get("addr")))
    with ExitStack() as stack:
        journal, failures = _open_files(options, stack)
        plan = stack.enter_context(closing(Plan(journal)))
        if os.isatty(STDIN):
            complain(_NAME, "type the inputs, one a line, and then Ctrl-D")
        text = plan.text(template, inputs_in(read_input(), b"\0" if "null" in options else b"\n"))
        status, is_quiet = 0, "quiet" in options
        if first := next(text, None):
            with await_turn(session, _terms(options), _NAME) as job:
                shown = not is_quiet and ("progress" in options or os.isatty(STDERR))
                how = "keep-order" in options, Bar() if shown else None
                collector = Collector(plan, journal, failures, *how)
                status = _run(job, options, chain([first], text), collector)
        elif not plan.skipped and not is_quiet:
            complain(_NAME, "nothing ran, since standard input had no lines")
        if plan.skipped and not is_quiet:
            complain(_NAME, f"{plan.skipped} tasks had been done before, and were skipped")
        if journal and "reduce" in options:
            if not status:
                return _reduce(options["reduce"], journal.outputs())
            complain(_NAME, "the --reduce command was not run, since it needs every task's output")
        return status


def _open_files(options: dict[str, str], stack: ExitStack) -> tuple[Journal | None, Failures]:
    refuse_in_tree(*(options.get(name) for name in _FILES))
    journal = None
    keeps_output = "reduce" in options or "output" in options
    if "resume" in options or keeps_output:
        journal = stack.enter_context(closing(Journal(options.get("resume"), keeps_output)))
    if journal and "output" in options:
        _open(options["output"], "ab").close()  # so that a bad path is known before the work
        stack.callback(_save, options["output"], journal)
    if "failures" in options:
        return journal, Failures(stack.enter_context(_open(options["failures"], "wb")))
    return journal, Failures(None)


def _open(path: str, mode: str) -> IO[bytes]:
    return open(STDOUT, mode, closefd=False) if path == "-" else open(path, mode)


def _save(path: str, journal: Journal) -> None:
    with _open(path, "wb") as file:
        file.writelines(journal.outputs())


def _check(options: dict[str, str], words: list[str]) -> None:
    if "batch" in options and not words:
        raise Misuse("--batch needs a COMMAND to give the inputs to")
    if "output" in options and "reduce" in options:
        raise Misuse("--reduce takes all the output; drop -o, and end its command with > FILE")
    taken = {os.path.realpath("/dev/stdin"): "standard input"}
    for name in _FILES:
        if name in options and (path := os.path.realpath(options[name])) != os.devnull:
            if path in taken:
                raise Misuse(
                    f"{options[name]} is {taken[path]} already; give --{name} another file"
                )
            taken[path] = f"the file of --{name}"
    for name in ("procs", "threads", "batch", "retry", "tasktime"):
        try:
            if name == "tasktime" and name in options:
                parse_duration(options[name])
            elif name in options:
                parse_count(options[name], least=int(name != "retry"))
        except ValueError as error:
            raise Misuse(f"--{name}: {error}") from None


def _count(options: dict[str, str], name: str) -> int:
    return parse_count(options.get(name, "1"))


def _terms(options: dict[str, str]) -> str:
    terms = options.get("on", "")
    if any(term.lower().startswith("cpus=") for term in terms.split("/")):
        return terms
    if terms or "procs" in options:
        return f"{terms}/cpus={_count(options, 'procs') * _count(options, 'threads')}"
    return "cpus=all"


def _run(job: Job, options: dict[str, str], text: Iterator[bytes], collector: Collector) -> int:
    valued = [it for it in ("procs", "threads", "retry", "tasktime") if it in options]
    settings = [["transient"], *([name, options[name]] for name in valued)]
    settings += [["failfast"]] * ("failfast" in options)
    send(job, b"".join(command(*words) for words in settings))

    refusals: list[OSError] = []
    in_background(lambda: _feed(job, text, refusals))
    try:
        collector.collect(job)
    except KeyboardInterrupt:
        complain(_NAME, f"interrupted: {collector.summary('did not end')}")
        if "resume" in options:
            complain(_NAME, "run the same command again to go on")
        else:
            complain(_NAME, "a run that was begun with --resume FILE can go on where it stopped")
        raise
    status = job.wait()
    if collector.failures.count or collector.unfinished:
        complain(_NAME, collector.summary("never ran"))
    if refusals:
        raise refusals[0]
    if status and (status > 1 or not collector.failures.count):
        complain(_NAME, job.info()["reason"])
    return status


def _feed(job: Job, text: Iterator[bytes], refusals: list[OSError]) -> None:
    """The tasks before a bad input still run. The list ends only after that has been noted."""

    def until_refused() -> Iterator[bytes]:
        try:
            yield from text
        except OSError as error:
            refusals.append(error)

    try:
        job.run_tasks(until_refused())
    except OSError as error:
        if error.errno != errno.EPIPE:  # which only says that the job has ended
            refusals.append(error)
            job.kill()


def _reduce(line: str, outputs: Iterable[bytes]) -> int:
    sys.stdout.flush()
    with subprocess.Popen(line, shell=True, stdin=subprocess.PIPE) as reducer:
        assert reducer.stdin
        with suppress(BrokenPipeError):
            copy(outputs, reducer.stdin.fileno())
    return reducer.returncode if reducer.returncode >= 0 else SIGNALLED - reducer.returncode
