"""`uem simulate`."""

import json
from pathlib import Path

from uemfs.cli.analysis import modelled, runs
from uemfs.cli.analysis.replays import LOG_HELP, LOG_OPTIONS, about, load, shown, summary
from uemfs.cli.parser import Misuse, Option, Options, UemCommand, whole
from uemfs.cli.refusals import refusals
from uemfs.policies.plugins import names
from uemfs.policies.simulation.metrics import SIGNS, measure
from uemfs.policies.simulation.replay_log import ReplayLog
from uemfs.policies.simulation.simulator import replay
from uemfs.trace.simulated import of_replay


@UemCommand(
    "simulate [LOG]",
    "Replay a workload log under a queue discipline, or place jobs on a modelled cluster.",
    [
        *LOG_OPTIONS,
        Option("--schedule", "also list the jobs, in the order that they start"),
        Option("--trace FILE", "save the run, for `uem trace` and `uem report`", Path),
        Option("--cluster FILE", "model nodes that differ: TOML with them and jobs", Path),
        Option(
            "--policy NAME",
            "with it, a placement policy, FILE.py or exhaustive",
            hints=lambda: [*names("uemfs.placement", {}), "exhaustive"],
        ),
        Option("--rounds N", "play it N times; report the last", whole(1, 10_000)),
        Option("--no-launchers", "run every job on its node's Linux CPUs"),
    ],
    "uem simulate KTH-SP2-1996-2.1-cln.swf.gz --discipline easy\n"
    "uem cat history | uem simulate - --config registry.toml --json\n"
    "uem simulate --cluster examples/mos_study.toml --policy match --rounds 2",
    operand_help=LOG_HELP,
).does
def simulate(options: Options, log: str | None = None) -> int:
    options.log = log
    if not options.cluster and (options.policy or options.rounds or options.no_launchers):
        raise Misuse("--policy, --rounds and --no-launchers need --cluster FILE")
    if options.cluster and options.procs:
        raise Misuse("with --cluster, its file says how many processors there are; drop --procs")
    if not options.cluster and not options.log:
        raise Misuse("give a LOG, or --cluster FILE")
    if str(options.trace) == "-":
        raise Misuse("standard output is for the figures, so --trace needs a file's name")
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


def _schedule(trace: ReplayLog, starts: list[float]) -> list[dict[str, object]]:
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
