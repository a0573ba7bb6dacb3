"""`uem map`: a task list made from standard input."""

import os
import sys
from contextlib import ExitStack, closing
from functools import partial

from uemfs.cli import signals
from uemfs.cli.map import results
from uemfs.cli.map.collector import OutputCollector
from uemfs.cli.map.detached import run_detached
from uemfs.cli.map.failures import Failures
from uemfs.cli.map.inputs import read_inputs, split_sources
from uemfs.cli.map.journal import Journal
from uemfs.cli.map.plan import MapPlan
from uemfs.cli.map.progress import Bar
from uemfs.cli.map.run import NAME, MapRun
from uemfs.cli.map.spill_file import SpillFile
from uemfs.cli.map.template import Template
from uemfs.cli.options import ADDR, cpus_needed, duration, on, verb_lines
from uemfs.cli.parser import Misuse, Option, Options, UemCommand
from uemfs.cli.refusals import refuse_in_tree
from uemfs.cli.run import require_room
from uemfs.cli.streams import STDERR, STDIN, complain, read_input
from uemfs.client.address import find
from uemfs.client.session import Session
from uemfs.client.terms import has_term, in_allocation
from uemfs.client.text import command
from uemfs.model.units import parse_count

_FILES = "resume", "output", "failures"  # the options that name one to write
_NEED_A_CLIENT = (*_FILES, "keep-order", "reduce", "progress")
_COUNT = partial(parse_count, least=1)


_VERB_OPTIONS = [
    Option("-j, --procs N", "tasks at a time on each node (default: one for each CPU)", _COUNT),
    Option("--threads N", "CPUs for each task", _COUNT),
    Option(
        "--retry N",
        "run a task that fails or is lost up to N more times",
        partial(parse_count, least=0),
    ),
    Option("--tasktime DURATION", "end each task after this long, as in 90s or 10m", duration),
    Option("--failfast", "end all tasks as soon as one fails"),
]


@UemCommand(
    "map [COMMAND...]",
    "Run one task for each line of standard input. In COMMAND, {} stands for the line,\n"
    "which otherwise comes last; {.} {/} {//} {/.} are it without its extension, its\n"
    "base name, its directory, and its base name without extension. {1} {2} are its\n"
    "columns, {#} and {%} the numbers of the task and its slot, from 1, and {{2}} is the\n"
    "text {2}. With no COMMAND the lines are shell commands, which bash runs. Inputs\n"
    "may also follow COMMAND, after ::: . The exit status is 1 if any task failed.",
    [
        on("the allocation, such as num=4/cpus=8 (default: one whole node)"),
        *_VERB_OPTIONS,
        Option("--name NAME", "a name for `uem ps` and for queries"),
        Option("--detach", "queue the tasks and print the job's id; `uem logs` has the output"),
        Option("-0, --null", "inputs end with NUL, as from `find -print0`"),
        Option(
            "--colsep REGEX",
            "split each input there into the columns {1}, {2} and so on",
            os.fsencode,
        ),
        Option("-k, --keep-order", "print output in the order of the input, not as tasks end"),
        Option("-n, --batch N", "give each task up to N inputs", _COUNT),
        Option("--reduce COMMAND", "pipe all output, in input order, to this shell command here"),
        Option("--resume FILE", "note finished tasks in FILE, and skip those that it has"),
        Option(
            "-o, --output FILE",
            "in the end, put there the output of each task that has succeeded,"
            " in this run or in those that it resumes: once, and in input order",
        ),
        Option("--failures FILE", "list every failed task there, with the reason"),
        Option("--progress", "show progress even if standard error is no terminal"),
        Option("-q, --quiet", "show no progress"),
        ADDR,
    ],
    "find . -name '*.log' -print0 | uem map -0 --on num=4/cpus=all -- gzip {}\n"
    "nohup uem map --resume journal -o results --failures failed ./solve <inputs &",
    verbatim_from=1,
).does
def map(options: Options, *operands: str) -> int:
    words, sources = split_sources([os.fsencode(word) for word in operands])
    _check(options, words)
    template = Template(words, options.batch or 1, colsep=options.colsep, sources=len(sources))
    inputs = read_inputs(words, sources, read_input(), b"\0" if options.null else b"\n")
    session = Session(find(options.addr))
    inside = "" if options.addr else in_allocation(options.on)
    terms = _terms(inside or options.on, options)
    if inside and options.on:
        require_room(session, terms)
    if options.detach:
        with closing(MapPlan(None, 0)) as plan:
            text = plan.text(template, inputs)
            return run_detached(session, plan, terms, _settings(options), text)
    with ExitStack() as stack:
        journal, failures = _open_files(options, words, stack)
        plan = stack.enter_context(closing(MapPlan(journal, options.retry or 0)))
        bar = Bar() if not options.quiet and (options.progress or os.isatty(STDERR)) else None
        spill = SpillFile() if options.keep_order else None
        collector = OutputCollector(plan, journal, failures, spill, bar)
        if not sources and os.isatty(STDIN):
            complain(NAME, "type the inputs, one a line, and then Ctrl-D")
        run = MapRun(session, plan, collector)
        stack.callback(run.await_release)
        signals.raise_on_first()
        try:
            try:
                text = plan.text(template, inputs)
                status = run.run(terms, _settings(options), text)
            finally:
                _save(options, journal, plan)
        except signals.Signalled as signalled:
            signals.die_soon(signalled.number)
            if run.has_begun:
                _sum_up_interruption(collector, options.resume is not None)
            raise
        finally:
            collector.close()
        if not options.quiet and plan.skipped:
            complain(NAME, f"{plan.skipped} tasks had been done before, and were skipped")
        elif not options.quiet and not run.has_begun:
            complain(NAME, "nothing ran, since standard input had no lines")
        if journal and options.reduce is not None:
            if not status:
                return results.reduce(options.reduce, journal.outputs(plan.is_complete))
            complain(NAME, "the --reduce command was not run, since it needs every task's output")
        return status


def _open_files(
    options: Options, words: list[bytes], stack: ExitStack
) -> tuple[Journal | None, Failures]:
    refuse_in_tree(*(getattr(options, name) for name in _FILES))
    journal = None
    keeps_output = options.reduce is not None or options.output is not None
    if options.resume is not None or keeps_output:
        colsep = [] if options.colsep is None else [options.colsep]
        journal = Journal(options.resume, keeps_output, words, colsep)
        stack.callback(journal.close)
    if options.output is not None:  # so that a bad path is known before the work
        stack.enter_context(results.open_output(options.output, "ab"))
    if path := options.failures:
        return journal, Failures(stack.enter_context(results.open_output(path, "wb")), path)
    return journal, Failures(None)


def _save(options: Options, journal: Journal | None, plan: MapPlan) -> None:
    """An error here must not hide the one that ended the run."""
    if journal and options.output is not None:
        cause = sys.exception()
        outputs = partial(journal.outputs, plan.is_complete)
        try:
            results.save(options.output, outputs, options.resume is not None)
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


def _check(options: Options, words: list[bytes]) -> None:
    for name in _NEED_A_CLIENT if options.detach else ():
        if getattr(options, name.replace("-", "_")) not in (None, False):
            advice = "the job's own files have the results, and `uem requeue --failed` goes on"
            raise Misuse(f"--{name} needs `uem map` to stay; with --detach {advice}")
    if options.batch and not words:
        raise Misuse("--batch needs a COMMAND to give the inputs to")
    if options.output is not None and options.reduce is not None:
        raise Misuse("--reduce takes all the output; drop -o, and end its command with > FILE")
    taken = {os.path.realpath("/dev/stdin"): "standard input"}
    for name in _FILES:
        given = getattr(options, name)
        if given is not None and (path := os.path.realpath(given)) != os.devnull:
            if path in taken:
                raise Misuse(f"{given} is {taken[path]} already; give --{name} another file")
            taken[path] = f"the file of --{name}"


def _terms(terms: str, options: Options) -> str:
    if has_term(terms, "cpus"):
        return terms
    if terms or options.procs:
        return f"{terms}/cpus={cpus_needed(options)}"
    return "cpus=all"


def _settings(options: Options) -> bytes:
    lines = [*[["transient"]] * (not options.detach), *verb_lines(options, _VERB_OPTIONS)]
    if options.name is not None:
        lines.append(["tag", f"name={options.name}"])
    return b"".join(command(*words) for words in lines)
