"""Small workloads for the simulator's tests."""

import random

from uemfs.policies import logs
from uemfs.policies.settings import check
from uemfs.policies.simulation.replay_log import prepare
from uemfs.policies.simulation.simulator import replay


def swf(jobs, processors=4, header=""):
    """Each job is (submitted, size, run, limit), and perhaps a user and a queue."""
    lines = [f"; MaxProcs: {processors}", *header.splitlines()]
    for number, (submitted, size, run, limit, *rest) in enumerate(jobs, 1):
        user, queue = [*rest, *(1, -1)[len(rest) :]]
        lines.append(
            f"{number} {submitted} -1 {run} {size} -1 -1 {size} {limit} -1 1 {user} 1 -1 {queue} "
            "-1 -1 -1"
        )
    return "\n".join(lines) + "\n"


def trace_of(jobs, settings, processors=4, header=""):
    return prepare(logs.parse(swf(jobs, processors, header).splitlines()), settings)


def starts(jobs, discipline="easy", processors=4, queues=None, header="", **policy):
    settings = check({"discipline": discipline, **policy}, queues or {})
    return replay(trace_of(jobs, settings, processors, header), settings)


def crowd(seed, count=120, processors=8):
    """A random workload that keeps a queue, with ties, repeats and loose limits."""
    dice = random.Random(seed)
    now, jobs = 0, []
    for _ in range(count):
        now += dice.choice((0, 0, 60, 600, 2400))
        limit = dice.choice((60, 600, 3600, 7200))
        run = dice.choice((limit, dice.randint(1, limit)))
        size = dice.choice((1, 1, 2, dice.randint(1, processors)))
        jobs.append((now, size, run, limit, dice.randint(1, 3)))
    return jobs
