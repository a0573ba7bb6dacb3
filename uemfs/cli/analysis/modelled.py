"""`uem simulate --cluster`."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from uemfs.cli.analysis import runs
from uemfs.cli.analysis.replays import configuration_of
from uemfs.cli.parser import Options
from uemfs.model.tags import escape
from uemfs.policies import logs
from uemfs.policies.app_history import AppHistory
from uemfs.policies.modelled import model, search
from uemfs.policies.modelled.replay import ModelPlacement, by_policy, replay
from uemfs.trace.simulated import of_model

EXHAUSTIVE = "exhaustive"


def simulate(options: Options) -> int:
    """Raises ValueError for a bad file or option."""
    settings = configuration_of(options).under(options.discipline)
    cluster = model.read(options.cluster, not options.no_launchers)
    if options.log:
        workload = logs.read(Path(options.log), options.columns)
        cluster = replace(cluster, jobs=model.submissions(workload, cluster))
    if not cluster.jobs:
        raise ValueError(f"there are no jobs; give a LOG, or [[jobs]] tables in {options.cluster}")
    settings, policy = settings.naming(options.policy or settings.place)
    if policy == EXHAUSTIVE:
        schedule = search.best(cluster, settings)
    else:
        choose, learnt = by_policy(policy, settings), AppHistory(settings.apps)
        for _ in range(options.rounds or 1):
            schedule = replay(cluster, settings, choose, learnt)
    if not schedule:
        cause = f"the nodes of {options.cluster} could run none of the jobs"
        raise ValueError(f"{cause}; compare the jobs' terms with its count, cpus and tags")
    if options.trace:
        about_it = f"{options.cluster.name}, placed by {policy} under {settings.discipline}"
        runs.save(of_model(cluster, schedule, about_it), options)
    about = {"policy": policy, "discipline": settings.discipline, "nodes": len(cluster.nodes)}
    counts = {"jobs": len(schedule), "skipped": len(cluster.jobs) - len(schedule)}
    figures, apps = _figures(schedule), _mean_runs(schedule)
    rows = list(map(_row, schedule)) if options.schedule else []
    if options.json:
        lists = {"apps": apps, "notes": cluster.notes()} | ({"schedule": rows} if rows else {})
        print(json.dumps({"model": True, **about, **counts, **figures, **lists}))
        return 0
    print("a model: {jobs} jobs on {nodes} nodes, placed by {policy}".format(**about, **counts))
    if counts["skipped"]:
        print(f"skipped {counts['skipped']}: too few nodes could run it")
    for note in cluster.notes():
        print(f"note: {escape(note)}")
    for key, seconds in (figures | {f"mean_run of {app}": it for app, it in apps.items()}).items():
        print(f"{key:<22} {seconds:.2f}s")
    if rows:
        print("", "\t".join(rows[0]).upper(), sep="\n")
    for row in rows:
        print("\t".join(escape(str(value)) for value in row.values()))
    return 0


def _figures(schedule: list[ModelPlacement]) -> dict[str, float]:
    last_end = max(job.started + job.seconds for job in schedule)
    return {
        "mean_wait": fmean(job.wait for job in schedule),
        "mean_run": fmean(job.seconds for job in schedule),
        "mean_turnaround": search.turnaround(schedule),
        "makespan": last_end - min(placed.job.at for placed in schedule),
    }


def _mean_runs(schedule: list[ModelPlacement]) -> dict[str, float]:
    times: dict[str, list[float]] = {}
    for placed in schedule:
        times.setdefault(placed.job.query.app, []).append(placed.seconds)
    return {app: fmean(seconds) for app, seconds in sorted(times.items()) if app}


def _row(placed: ModelPlacement) -> dict[str, object]:
    return {
        "id": placed.job.id,
        "terms": "/".join(placed.job.query.terms),
        "submitted": placed.job.at,
        "started": round(placed.started, 3),
        "ended": round(placed.started + placed.seconds, 3),
        "nodes": ",".join(placed.nodes),
        "placement": placed.reason,
    }
