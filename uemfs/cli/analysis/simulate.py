"""`uem simulate`."""

import json
from pathlib import Path

from uemfs.cli.analysis import modelled, runs
from uemfs.cli.analysis.replays import about, load, log_parser, shown, summary
from uemfs.cli.parser import refusals, whole
from uemfs.policies.simulation.metrics import SIGNS, measure
from uemfs.policies.simulation.replay_log import ReplayLog
from uemfs.policies.simulation.simulator import replay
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
