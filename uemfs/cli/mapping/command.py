"""`uem map`: a task list made from standard input."""

import os
import sys
from contextlib import ExitStack, closing
from functools import partial

from uemfs.cli import signals
from uemfs.cli.mapping import results
from uemfs.cli.mapping.collector import OutputCollector
from uemfs.cli.mapping.failures import Failures
from uemfs.cli.mapping.inputs import read_inputs, split_sources
from uemfs.cli.mapping.journal import Journal
from uemfs.cli.mapping.plan import MapPlan
from uemfs.cli.mapping.progress import Bar
from uemfs.cli.mapping.run import NAME, MapRun
from uemfs.cli.mapping.template import Template
from uemfs.cli.outputs import refuse_in_tree
from uemfs.cli.streams import STDERR, STDIN, complain, read_input
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.client.address import find
from uemfs.client.session import Session
from uemfs.client.text import command
from uemfs.model.units import parse_count, parse_duration

_FILES = "resume", "output", "failures"  # the options that name one to write
_SYNTAX = Syntax(
    "map [COMMAND...]",
    "Run one task for each line of standard input. In COMMAND, {} stands for the line,\n"
    "which otherwise comes last; {.} {/} {//} {/.} are it without its extension, its\n"
    "base name, its directory, and its base name without extension. {1} {2} are its\n"
    "columns, {#} and {%} the numbers of the task and its slot, from 1, and {{2}} is the\n"
    "text {2}. With no COMMAND the lines are shell commands, which bash runs. Inputs\n"
    "may also follow COMMAND, after ::: . The exit status is 1 if any task failed.",
    {
        "--on TERMS": "the allocation, such as num=4/cpus=8 (default: one whole node)",
        "-j, --procs N": "tasks at a time on each node (default: one for each CPU)",
        "--threads N": "CPUs for each task",
        "-0, --null": "inputs end with NUL, as from `find -print0`",
        "--colsep REGEX": "split each input there into the columns {1}, {2} and so on",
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
    options, operands = _SYNTAX.parse(arguments)
    words, sources = split_sources([os.fsencode(word) for word in operands])
    _check(options, words)
    colsep = os.fsencode(options["colsep"]) if "colsep" in options else None
    template = Template(words, _count(options, "batch"), colsep=colsep, sources=len(sources))
    inputs = read_inputs(words, sources, read_input(), b"\0" if "null" in options else b"\n")
    session = Session(find(options.get("addr")))
    with ExitStack() as stack:
        journal, failures = _open_files(options, words, stack)
        retries = parse_count(options.get("retry", "0"), least=0)
        plan = stack.enter_context(closing(MapPlan(journal, retries)))
        is_quiet = "quiet" in options
        bar = Bar() if not is_quiet and ("progress" in options or os.isatty(STDERR)) else None
        collector = OutputCollector(plan, journal, failures, "keep-order" in options, bar)
        if not sources and os.isatty(STDIN):
            complain(NAME, "type the inputs, one a line, and then Ctrl-D")
        run = MapRun(session, plan, collector)
        stack.callback(run.await_release)
        signals.raise_first()
        try:
            try:
                text = plan.text(template, inputs)
                status = run.see_through(_terms(options), _settings(options), text)
            finally:
                _save(options, journal, plan)
        except signals.Signalled as signalled:
            signals.die_soon(signalled.number)
            if run.has_begun:
                _sum_up_interruption(collector, "resume" in options)
            raise
        finally:
            collector.close()
        if not is_quiet and plan.skipped:
            complain(NAME, f"{plan.skipped} tasks had been done before, and were skipped")
        elif not is_quiet and not run.has_begun:
            complain(NAME, "nothing ran, since standard input had no lines")
        if journal and "reduce" in options:
            if not status:
                return results.reduce(options["reduce"], journal.outputs(plan.is_complete))
            complain(NAME, "the --reduce command was not run, since it needs every task's output")
        return status


def _open_files(
    options: dict[str, str], words: list[bytes], stack: ExitStack
) -> tuple[Journal | None, Failures]:
    refuse_in_tree(*(options.get(name) for name in _FILES))
    journal = None
    keeps_output = "reduce" in options or "output" in options
    if "resume" in options or keeps_output:
        colsep = [os.fsencode(options["colsep"])] if "colsep" in options else []
        journal = Journal(options.get("resume"), keeps_output, words, colsep)
        stack.callback(journal.close)
    if "output" in options:  # so that a bad path is known before the work
        stack.enter_context(results.open_output(options["output"], "ab"))
    if path := options.get("failures"):
        return journal, Failures(stack.enter_context(results.open_output(path, "wb")), path)
    return journal, Failures(None)


def _save(options: dict[str, str], journal: Journal | None, plan: MapPlan) -> None:
    """An error here must not hide the one that ended the run."""
    if journal and "output" in options:
        cause = sys.exception()
        outputs = partial(journal.outputs, plan.is_complete)
        try:
            results.save(options["output"], outputs, "resume" in options)
        except OSError as error:
            if cause is None:
                raise
            complain(NAME, error)


def _sum_up_interruption(collector: OutputCollector, is_resumable: bool) -> None:
    collector.close()
    complain(NAME, f"interrupted: {collector.summary('did not end')}")
    if is_resumable:
        complain(NAME, "run the same command again to go on")
    else:
        complain(NAME, "a run that was begun with --resume FILE can go on where it stopped")


def _check(options: dict[str, str], words: list[bytes]) -> None:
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


def _settings(options: dict[str, str]) -> bytes:
    valued = [it for it in ("procs", "threads", "retry", "tasktime") if it in options]
    settings = [["transient"], *([name, options[name]] for name in valued)]
    settings += [["failfast"]] * ("failfast" in options)
    return b"".join(command(*words) for words in settings)
