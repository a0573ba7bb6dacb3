"""The simulator's schedules, as the lines that a cluster would have stored."""

from collections.abc import Sequence
from math import isfinite

from uemfs.model import trace
from uemfs.model.record import ServerRecord
from uemfs.model.resources import want_of
from uemfs.model.tags import escape
from uemfs.policies.modelled.model import Model
from uemfs.policies.modelled.replay import ModelPlacement
from uemfs.policies.simulation.replay_log import ReplayLog
from uemfs.trace.lines import Lines

MACHINE = "machine"  # a replay of a log knows processors, and no boundaries between nodes


def of_replay(log: ReplayLog, starts: Sequence[float], about: str) -> Lines:
    lines = _new_lines(about, {MACHINE: log.processors}, log.jobs[0].submitted)
    for job, start, run in zip(log.jobs, starts, log.runs, strict=True):
        when = job.submitted, start, start + run
        lines.jobs[str(job.number)] = trace.JobLine(
            trace.FORMAT,
            job.id or str(job.number + 1),
            *when,
            num=1,
            cpus=job.size,
            nodes=(MACHINE,),
            user=job.user,
            queue=job.queue,
            time=job.limit if isfinite(job.limit) else None,
        )
    return lines


def of_model(model: Model, schedule: Sequence[ModelPlacement], about: str) -> Lines:
    nodes = {info["name"]: ServerRecord(info["name"], info) for info in model.nodes}
    sizes = {name: node.total("cpus") for name, node in nodes.items()}
    lines = _new_lines(about, sizes, min(it.job.at for it in schedule))
    for number, (job, start, run, names, _) in enumerate(schedule):
        when, want = (job.at, start, start + run), want_of(job.query, job.user)
        lines.jobs[str(number)] = trace.JobLine(
            trace.FORMAT,
            job.id,
            *when,
            num=len(names),
            cpus=min(nodes[name].share(want)["cpus"] for name in names),
            nodes=tuple(names),
            user=job.user,
            name=job.query.app,
            terms="/".join(job.query.terms),
            time=job.query.time_s,
        )
    return lines


def _new_lines(about: str, sizes: dict[str, int], at: float) -> Lines:
    if max(sizes.values()) > trace.MAX_CPUS:
        raise ValueError(f"a trace takes {trace.MAX_CPUS:,} processors at most; drop --trace")
    nodes = [trace.NodeLine(trace.FORMAT, name, at, cpus) for name, cpus in sizes.items()]
    return Lines(about, nodes=nodes, simulation=trace.Simulation(trace.FORMAT, escape(about)))
