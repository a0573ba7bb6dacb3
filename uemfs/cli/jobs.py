"""The commands that look at jobs: `uem status`, `wait` and `logs`."""

import errno
import json
import time
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial

from uemfs.cli.options import ADDR
from uemfs.cli.parser import Misuse, Option, Options, UemCommand, whole
from uemfs.cli.ps_nodes import element_counts
from uemfs.cli.selection import SELECTION_HELP, select
from uemfs.cli.streams import STDERR, STDOUT, complain, copy, printable, show
from uemfs.cli.use import use_against_request
from uemfs.client.background import in_background
from uemfs.client.cluster import Cluster, connect
from uemfs.client.job import Job, notable_reason
from uemfs.client.sets import awaited

YOUNG_JOB_S = 3.0
MOST_REPORTED = 10  # of the failures in a set

_AWAY = (errno.EHOSTDOWN, errno.ECONNREFUSED, errno.ENOENT, errno.ETIMEDOUT)


@UemCommand(
    "status ID",
    "Print a job's state, then exit=STATUS if it has ended, then the reason if there is one.\n"
    "What it has used of what it asked for follows on standard error.",
    [
        Option("--json", "print all of its info instead"),
        Option("--verdict", "print only running, success or failed, for a workflow manager"),
        ADDR,
    ],
    "uem status head.12",
).does
def status(options: Options, job_id: str) -> int:
    if options.verdict:
        if options.json:
            raise Misuse("give --json or --verdict, not both")
        show(_verdict(options.addr, job_id))
        return 0
    with connect(options.addr) as cluster:
        info = cluster.job(job_id).info()
    show(json.dumps(info, indent=2) if options.json else _summary(info))
    if not options.json and (use := use_against_request(info)):
        show(use, STDERR)  # scripts compare all of standard output
    return 0


@UemCommand(
    "wait JOB...",
    "Wait for jobs to end, and exit with the highest of their exit statuses. Jobs that come\n"
    "to satisfy the terms meanwhile are waited for too.",
    [ADDR],
    "uem wait head.12 head.13 && echo both succeeded\nuem wait name=sweep",
    operand_help=SELECTION_HELP,
).does
def wait(options: Options, *words: str) -> int:
    ids, terms = select(words)
    with connect(options.addr) as cluster:
        jobs = [cluster.job(job_id) for job_id in ids]
        for job in jobs if terms else jobs[1:]:
            with suppress(TimeoutError):  # refuse a mistyped id now, not after hours
                job.wait(timeout_s=0)
        status = _wait_for_all(cluster, terms) if terms else 0
        return max([status, *map(_wait_for, jobs)])


@UemCommand(
    "logs ID",
    "Print what a job has written so far, its standard error on ours. A job that was\n"
    f"just submitted gets {YOUNG_JOB_S:g} s to end first.",
    [
        Option("-f, --follow", "go on until its output ends"),
        Option("--stderr", "print only its standard error, on our standard output"),
        Option("--task INDEX", "print only that task's output, even while it runs", whole(0)),
        ADDR,
    ],
    "uem logs -f head.12",
).does
def logs(options: Options, job_id: str) -> int:
    with connect(options.addr) as cluster:
        job = cluster.job(job_id)
        is_whole = options.follow or _ends_soon(job)
        stream = partial(job.stream, follow=is_whole, task=options.task)
        stdout, stderr = stream("stdout"), stream("stderr")
        routes = [(stderr, STDOUT)] if options.stderr else [(stdout, STDOUT), (stderr, STDERR)]
        if options.follow:
            for copied in as_completed([in_background(partial(copy, *way)) for way in routes]):
                copied.result()
        else:
            for route in routes:
                copy(*route)
        if not is_whole:
            complain("uem logs", f"{job.id} has not ended; --follow waits for the rest")
        elif node := _absent_node(cluster, job):
            complain("uem logs", f"the output that {node} kept is missing until that node is back")
            return 1
    return 0


def _summary(info: dict[str, str]) -> str:
    exit_status = info.get("exit") and f"exit={info['exit']}"
    parts = info["state"], exit_status, element_counts(info), notable_reason(info)
    return printable(" ".join(filter(None, parts)))


def _verdict(address: str | None, job_id: str) -> str:
    """An error would end the whole workflow, so a job that is gone or out of reach gets a word."""
    cluster = None
    try:
        with connect(address) as cluster:
            info = cluster.job(job_id).info()
    except OSError as error:
        is_gone = cluster and error.errno == errno.ENOENT
        if not is_gone and error.errno not in _AWAY:
            raise
        complain("uem status", error)
        return "failed" if is_gone else "running"
    if not info["exit"]:
        return "running"
    _report_end("uem status", job_id, info)
    return "success" if info["state"] == "done" else "failed"


def _report_end(program: str, job_id: str, info: dict[str, str]) -> None:
    """Status 0 can hide that a job was killed, or that what it left running was."""
    if info["state"] != "done" or notable_reason(info):
        complain(program, f"{job_id} {_summary(info)}")


def _wait_for(job: Job) -> int:
    exit_status = job.wait()
    with suppress(OSError):  # a held job is gone as soon as it ends
        _report_end("uem wait", job.id, job.info())
    return exit_status


def _wait_for_all(cluster: Cluster, terms: str) -> int:
    if exit_status := cluster.wait(terms):
        with suppress(OSError):
            failed = cluster.jobs(f"{awaited(cluster._session, terms)}/exit=1..")
            for info in failed[:MOST_REPORTED]:
                _report_end("uem wait", info["id"], info)
            if failed[MOST_REPORTED:]:
                complain("uem wait", f"and {len(failed) - MOST_REPORTED} more; see `uem ps`")
    return exit_status


def _absent_node(cluster: Cluster, job: Job) -> str:
    """One that was lost with some of the job's output. A provided node hands that over first."""
    with suppress(FileNotFoundError):  # a held job is gone as soon as it ends
        if (info := job.info())["state"] == "lost":
            down = {it["name"] for it in cluster.nodes() if it["state"] == "down"}
            return min(down.intersection(info["nodes"].split(",")), default="")
    return ""


def _ends_soon(job: Job) -> bool:
    info = job.info()
    if info.get("exit"):
        return True
    age_s = max(0.0, time.time() - float(info["submitted"]))
    try:
        job.wait(timeout_s=max(0.0, YOUNG_JOB_S - age_s))
    except TimeoutError:
        return False
    return True
