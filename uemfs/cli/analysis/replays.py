"""What `uem simulate` and `uem tune` share: a log's options, and words for its replay."""

import argparse
from pathlib import Path

from uemfs.cli.parser import Parser, whole
from uemfs.daemon.settings import READERS, TABLES
from uemfs.policies import logs
from uemfs.policies.configuration import Configuration
from uemfs.policies.logs.workload import LATEST_S
from uemfs.policies.settings import PolicySettings
from uemfs.policies.simulation.replay_log import ReplayLog, prepare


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


def configuration_of(options: argparse.Namespace) -> Configuration:
    return Configuration.read(options.config, other_keys=[*READERS, *TABLES])


def load(options: argparse.Namespace) -> tuple[Configuration, PolicySettings, ReplayLog]:
    configuration = configuration_of(options)
    settings = configuration.under(options.discipline)
    workload = logs.read(Path(options.log), options.columns)
    return configuration, settings, prepare(workload, settings, options.procs)


def about(trace: ReplayLog, settings: PolicySettings) -> dict[str, object]:
    return {
        "discipline": settings.discipline,
        "procs": trace.processors,
        "skipped_why": dict(trace.skipped),
        "notes": dict(trace.notes),
    }


def summary(trace: ReplayLog, settings: PolicySettings) -> list[str]:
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
