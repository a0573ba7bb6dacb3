"""The commands that send a verb to jobs, such as `uem kill`, `set` and `requeue`."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from uemfs.cli.options import ADDR
from uemfs.cli.parser import Misuse, Option, Options, UemCommand
from uemfs.cli.selection import SELECTION_HELP, is_id, select
from uemfs.cli.streams import complain
from uemfs.client.cluster import connect


@UemCommand(
    "kill JOB...",
    "End jobs with TERM, then KILL after a grace time. Their output and status stay.",
    [Option("-s, --signal NAME", "only send this signal; -HUP and -9 work too"), ADDR],
    "uem kill head.12\nuem kill name=sweep state=queued",
    rewrite=lambda words: [re.sub(r"^-(?=[0-9A-Z])", "--signal=", word) for word in words],
    operand_help=SELECTION_HELP,
).does
def kill(options: Options, *jobs: str) -> int:
    words = ["kill"] if options.signal is None else ["signal", options.signal]
    return _send("kill", options, jobs, words)


@UemCommand(
    "set JOB K=V...",
    "Change the terms of jobs. A waiting job may change any, and a running one its time\n"
    "and mem, or if it is a task list or an allocation its num. Only the first word\n"
    "selects by terms, so join those with slashes.",
    [ADDR],
    "uem set head.12 time=+1h mem=8G\nuem set name=sweep/state=queued priority=5",
    operand_help=SELECTION_HELP,
).does
def set(options: Options, first: str, *words: str) -> int:
    changes = [word for word in words if not is_id(word)]
    if not changes:
        raise Misuse("K=V is missing")
    return _send("set", options, [first, *filter(is_id, words)], ["set", *changes])


@UemCommand(
    "stop [JOB...]",
    "Keep waiting jobs from starting, and suspend running ones, until `uem start`.",
    [ADDR],
    "uem stop name=sweep state=queued",
    operand_help=SELECTION_HELP,
).does
def stop(options: Options, *jobs: str) -> int:
    if not jobs:
        raise Misuse("JOB is missing (to stop a cluster, did you mean down?)")
    return _send("stop", options, jobs, ["stop"])


@UemCommand(
    "start [JOB...]",
    "Let jobs go on after `uem stop`.",
    [ADDR],
    "uem start name=sweep",
    operand_help=SELECTION_HELP,
).does
def start(options: Options, *jobs: str) -> int:
    if not jobs:
        raise Misuse("JOB is missing (to start a cluster, did you mean up?)")
    return _send("start", options, jobs, ["start"])


@UemCommand(
    "requeue JOB...",
    "Run jobs again under the same ids, whether they have ended or not.",
    [
        Option("--failed", "only the failures of an array or task list, under their old indexes"),
        Option("--set TERMS", "change these terms first, such as mem=8G/time=4h", separator="/"),
        ADDR,
    ],
    "uem requeue --failed head.12\nuem requeue name=sweep state=timeout --set time=4h",
    operand_help=SELECTION_HELP,
).does
def requeue(options: Options, *jobs: str) -> int:
    words = ["requeue", *["failed"] * options.failed, *filter(None, options.set.split("/"))]
    return _send("requeue", options, jobs, words)


@UemCommand(
    "migrate JOB...",
    "Move task lists, and jobs that save on their warn signal, once there is room elsewhere.",
    [
        Option("--to TERMS", "where they are to go, such as name=n12 or os=mos", separator="/"),
        Option("--off", "withdraw a move that has no room yet"),
        ADDR,
    ],
    "uem migrate head.12\nuem migrate head.12 --to name=n12",
    operand_help=SELECTION_HELP,
).does
def migrate(options: Options, *jobs: str) -> int:
    if options.off and options.to:
        raise Misuse("give --to or --off, not both")
    if any(map(is_id, jobs)) and not all(map(is_id, jobs)):
        raise Misuse("terms select jobs; to say where a job is to go, write --to TERMS")
    words = ["migrate", *["off"] * options.off, *filter(None, options.to.split("/"))]
    return _send("migrate", options, jobs, words)


def _send(name: str, options: Options, jobs: Sequence[str], words: list[str]) -> int:
    """One job's refusal does not keep the command from the others."""
    (ids, terms), failed = select(jobs), False
    with connect(options.addr) as cluster:
        sends: list[Callable[..., None]] = [cluster.job(job_id).ctl for job_id in ids]
        if terms:
            sends.append(partial(cluster.ctl, terms))
        for send in sends:
            try:
                send(*words)
            except OSError as error:
                complain(f"uem {name}", error)
                failed = True
    return int(failed)
