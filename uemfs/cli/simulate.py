"""`uem simulate`, and what `uem tune` shares with it."""

import argparse
import errno
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from uemfs.cli import modelled, runs
from uemfs.cli.parser import Parser
from uemfs.policies import logs
from uemfs.policies.configuration import Configuration
from uemfs.policies.logs.workload import LATEST_S
from uemfs.policies.metrics import SIGNS, measure
from uemfs.policies.settings import Settings
from uemfs.policies.simulator import replay
from uemfs.policies.trace import Trace, prepare
from uemfs.trace.simulated import of_replay

_EXAMPLE = """\
uem simulate KTH-SP2-1996-2.1-cln.swf.gz --discipline easy
uem cat history | uem simulate - --config registry.toml --json
uem simulate --cluster examples/mos_study.toml --policy match --rounds 2"""


def simulate(arguments: list[str]) -> int:
    about_it = (
        "Replay a workload log under a queue discipline, or place jobs on a modelled cluster."
    )
    parser = log_parser("simulate", about_it, _EXAMPLE, needs_log=False)
    parser.add_argument(
        "--schedule", action="store_true", help="also list the jobs, in the order that they start"
    )
    parser.add_argument(
        "--trace", metavar="FILE", type=Path, help="save the run, for `uem trace` and `uem report`"
    )
    add = parser.add_argument
    add("--cluster", metavar="FILE", type=Path, help="model unlike nodes: TOML with them and jobs")
    add("--policy", metavar="NAME", help="with it, a placement policy, FILE.py or exhaustive")
    add("--rounds", metavar="N", type=whole(1, 10_000), help="play it N times; report the last")
    add("--no-launchers", action="store_true", help="run every job on its node's Linux CPUs")
    options = parser.parse_args(arguments)
    if not options.cluster and (options.policy or options.rounds or options.no_launchers):
        parser.error("--policy, --rounds and --no-launchers need --cluster FILE")
    if options.cluster and options.procs:
        parser.error("with --cluster, its file says how many processors there are; drop --procs")
    if not options.cluster and not options.log:
        parser.error("give a LOG, or --cluster FILE")
    if str(options.trace) == "-":
        parser.error("standard output is for the figures, so --trace needs a file's name")
    with refusals():
        if options.cluster:
            return modelled.simulate(options)
        _, settings, trace = load(options)
        starts = replay(trace, settings)
        if options.trace:
            about_it = f"{Path(options.log).name}, {summary(trace, settings)[0]}"
            runs.save(of_replay(trace, starts, about_it), options)
    metrics = measure(trace, starts)
    schedule = _schedule(trace, starts) if options.schedule else []
    if options.json:
        listed = {"schedule": schedule} if schedule else {}
        print(json.dumps(metrics._asdict() | about(trace, settings) | listed))
        return 0
    print(*summary(trace, settings), sep="\n")
    for key in SIGNS:
        print(f"{key:<23}{shown(key, getattr(metrics, key))}")
    if schedule:
        print("", "\t".join(schedule[0]).upper(), sep="\n")
    for job in schedule:
        print("\t".join(ascii(value).strip("'") for value in job.values()))
    return 0


def log_parser(command: str, about_it: str, example: str, needs_log: bool = True) -> Parser:
    parser = Parser(f"uem {command}", about_it, example, "LOG" if needs_log else "[LOG]")
    add = parser.add_argument
    add(
        "log",
        metavar="LOG",
        nargs=None if needs_log else "?",
        help="Standard Workload Format, `sacct -P` output or a history file, plain or gzip; "
        "- is standard input",
    )
    add(
        "--discipline",
        metavar="NAME",
        help="fcfs, easy, leveling, weighted, coallocate, or your own FILE.py"
        " (default: the configuration's, else easy)",
    )
    add("--config", metavar="FILE", type=Path, help="TOML with [policy] and [queues.NAME] tables")
    add(
        "--procs",
        metavar="N",
        type=whole(1, int(LATEST_S)),
        help="the machine's processors (default: as the log says, else the most seen in use)",
    )
    add(
        "--columns",
        metavar="NAME,...",
        type=lambda text: text.split(","),
        default=[],
        help="the columns of sacct output that has no header (default: Open XDMoD's)",
    )
    add("--json", action="store_true", help="print one JSON object")
    return parser


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} to {most}")
        return int(text)

    return parse


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None


def load(options: argparse.Namespace) -> tuple[Configuration, Settings, Trace]:
    configuration = Configuration.read(options.config)
    settings = configuration.under(options.discipline)
    workload = logs.read(Path(options.log), options.columns)
    return configuration, settings, prepare(workload, settings, options.procs)


def about(trace: Trace, settings: Settings) -> dict[str, object]:
    return {
        "discipline": settings.discipline,
        "procs": trace.processors,
        "skipped_why": dict(trace.skipped),
        "notes": dict(trace.notes),
    }


def summary(trace: Trace, settings: Settings) -> list[str]:
    return [
        f"{len(trace.jobs)} jobs on {trace.processors} processors under {settings.discipline}",
        *(f"skipped {count}: {reason}" for reason, count in trace.skipped.items()),
        *(f"note: {count} {note}" for note, count in trace.notes.items()),
    ]


def shown(key: str, value: float) -> str:
    if key.endswith("utilisation"):
        return f"{value:.2%}"
    if key.endswith("wait"):
        return f"{value / 3600:.2f}h" if value >= 3600 else f"{value:.2f}s"
    return f"{value:.2f}"


def _schedule(trace: Trace, starts: list[float]) -> list[dict[str, object]]:
    rows = sorted(zip(trace.jobs, starts, trace.runs, strict=True), key=lambda row: row[1])
    return [
        {
            "id": job.id,
            "queue": job.queue,
            "procs": job.size,
            "submitted": job.submitted,
            "started": start,
            "ended": start + run,
        }
        for job, start, run in rows
    ]
