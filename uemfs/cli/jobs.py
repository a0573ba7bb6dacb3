"""The commands that take job ids: `uem status`, `wait`, `logs` and `kill`."""

import errno
import json
import re
import time
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial

from uemfs.cli.options import ADDR
from uemfs.cli.parser import Misuse, Option, Options, UemCommand
from uemfs.cli.streams import STDERR, STDOUT, complain, copy, printable, show
from uemfs.client.background import in_background
from uemfs.client.cluster import Cluster, connect
from uemfs.client.job import Job, notable_reason

YOUNG_JOB_S = 3.0

_AWAY = (errno.EHOSTDOWN, errno.ECONNREFUSED, errno.ENOENT, errno.ETIMEDOUT)


@UemCommand(
    "status ID",
    "Print a job's state, then exit=STATUS if it has ended, then the reason if there is one.",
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
    return 0


@UemCommand(
    "wait ID...",
    "Wait for jobs to end, and exit with the highest of their exit statuses.",
    [ADDR],
    "uem wait head.12 head.13 && echo both succeeded",
).does
def wait(options: Options, *ids: str) -> int:
    with connect(options.addr) as cluster:
        jobs = [cluster.job(job_id) for job_id in ids]
        for job in jobs[1:]:
            with suppress(TimeoutError):  # refuse a mistyped id now, not after hours
                job.wait(timeout_s=0)
        return max(map(_wait_for, jobs))


@UemCommand(
    "logs ID",
    "Print what a job has written so far, its standard error on ours. A job that was\n"
    f"just submitted gets {YOUNG_JOB_S:g} s to end first.",
    [
        Option("-f, --follow", "go on until its output ends"),
        Option("--stderr", "print only its standard error, on our standard output"),
        ADDR,
    ],
    "uem logs -f head.12",
).does
def logs(options: Options, job_id: str) -> int:
    with connect(options.addr) as cluster:
        job = cluster.job(job_id)
        whole = options.follow or _ends_soon(job)
        stdout, stderr = job.stream("stdout", follow=whole), job.stream("stderr", follow=whole)
        routes = [(stderr, STDOUT)] if options.stderr else [(stdout, STDOUT), (stderr, STDERR)]
        if options.follow:
            for copied in as_completed([in_background(partial(copy, *way)) for way in routes]):
                copied.result()
        else:
            for route in routes:
                copy(*route)
        if not whole:
            complain("uem logs", f"{job.id} has not ended; --follow waits for the rest")
        elif node := _absent_node(cluster, job):
            complain("uem logs", f"the output that {node} kept is missing until that node is back")
            return 1
    return 0


@UemCommand(
    "kill ID...",
    "End jobs with TERM, then KILL after a grace time. Their output and status stay.",
    [Option("-s, --signal NAME", "only send this signal; -HUP and -9 work too"), ADDR],
    "uem kill head.12",
    rewrite=lambda words: [re.sub(r"^-(?=[0-9A-Z])", "--signal=", word) for word in words],
).does
def kill(options: Options, *ids: str) -> int:
    words = ["kill"] if options.signal is None else ["signal", options.signal]
    failed = False
    with connect(options.addr) as cluster:
        for job_id in ids:
            try:
                cluster.job(job_id).ctl(*words)
            except OSError as error:
                complain("uem kill", error)
                failed = True
    return int(failed)


def _summary(info: dict[str, str]) -> str:
    exit_status = info.get("exit") and f"exit={info['exit']}"
    return printable(" ".join(filter(None, [info["state"], exit_status, notable_reason(info)])))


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
