"""Commands for jobs that outlive the terminal: submit, status, wait, logs and kill."""

import errno
import json
import re
import time
from concurrent.futures import as_completed
from contextlib import suppress
from functools import partial

from uemfs.cli import signals
from uemfs.cli.streams import STDERR, STDOUT, complain, copy, printable, show
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.client.background import in_background
from uemfs.client.cluster import Cluster, connect
from uemfs.client.job import Job, remark

YOUNG_JOB_S = 3.0

_AWAY = (errno.EHOSTDOWN, errno.ECONNREFUSED, errno.ENOENT, errno.ETIMEDOUT)

_SUBMIT = Syntax(
    "submit COMMAND [ARG...]",
    "Queue a command and print its job id. It will start in this directory, with this\n"
    "environment and no input.",
    {
        "--on TERMS": "what it needs, such as os=mos/cpus=4/time=2h (default: one CPU)",
        "--name NAME": "a name for `uem ps` and for queries",
        "--retry N": "if it fails or is lost, run it again up to N times",
        "--stdout PATH": "write its output to a file on the node instead of the spool",
        "--stderr PATH": "the same for its standard error",
    },
    "id=$(uem submit --on cpus=4/time=2h -- ./simulate --steps 1000)",
    verbatim_from=1,
)
_STATUS = Syntax(
    "status ID",
    "Print a job's state, then exit=STATUS if it has ended, then the reason if there is one.",
    {
        "--json": "print all of its info instead",
        "--verdict": "print only running, success or failed, for a workflow manager",
    },
    "uem status head.12",
)
_WAIT = Syntax(
    "wait ID...",
    "Wait for jobs to end, and exit with the highest of their exit statuses.",
    {},
    "uem wait head.12 head.13 && echo both succeeded",
)
_LOGS = Syntax(
    "logs ID",
    "Print what a job has written so far, its standard error on ours. A job that was\n"
    f"just submitted gets {YOUNG_JOB_S:g} s to end first.",
    {
        "-f, --follow": "go on until its output ends",
        "--stderr": "print only its standard error, on our standard output",
    },
    "uem logs -f head.12",
)
_KILL = Syntax(
    "kill ID...",
    "End jobs with TERM, then KILL after a grace time. Their output and status stay.",
    {"-s, --signal NAME": "only send this signal; -HUP and -9 work too"},
    "uem kill head.12",
)


def submit(arguments: list[str]) -> int:
    options, argv = _SUBMIT.parse(arguments)
    terms, retry = options.get("on", ""), options.get("retry")
    if retry is not None and not retry.isdecimal():
        raise Misuse(f"--retry takes a whole number, not {retry!r}")
    with connect(options.get("addr")) as cluster:
        job = None
        try:
            with signals.SignalsDelayed(may_hang=True):
                job = cluster.submit(
                    argv,
                    on=terms,
                    name=options.get("name"),
                    retry=None if retry is None else int(retry),
                    stdout=options.get("stdout"),
                    stderr=options.get("stderr"),
                )
            show(job.id)
        except BaseException:
            if job:  # nobody has its id
                job.release()
            raise
        with suppress(OSError):  # the job is queued, whatever becomes of this warning
            if short := cluster.shortfall(terms):
                complain("uem submit", f"{job.id} waits for a node to join, since {short}")
    return 0


def status(arguments: list[str]) -> int:
    options, (job_id,) = _STATUS.parse(arguments)
    if "verdict" in options:
        if "json" in options:
            raise Misuse("give --json or --verdict, not both")
        show(_verdict(options.get("addr"), job_id))
        return 0
    with connect(options.get("addr")) as cluster:
        info = cluster.job(job_id).info()
    show(json.dumps(info, indent=2) if "json" in options else _summary(info))
    return 0


def wait(arguments: list[str]) -> int:
    options, ids = _WAIT.parse(arguments)
    with connect(options.get("addr")) as cluster:
        jobs = [cluster.job(job_id) for job_id in ids]
        for job in jobs[1:]:
            with suppress(TimeoutError):  # refuse a mistyped id now, not after hours
                job.wait(timeout_s=0)
        return max(map(_wait_for, jobs))


def logs(arguments: list[str]) -> int:
    options, (job_id,) = _LOGS.parse(arguments)
    follow = "follow" in options
    with connect(options.get("addr")) as cluster:
        job = cluster.job(job_id)
        whole = follow or _ends_soon(job)
        stdout, stderr = job.stream("stdout", follow=whole), job.stream("stderr", follow=whole)
        routes = [(stderr, STDOUT)] if "stderr" in options else [(stdout, STDOUT), (stderr, STDERR)]
        if follow:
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


def kill(arguments: list[str]) -> int:
    as_for_kill = re.compile(r"^-(?=[0-9A-Z])")
    options, ids = _KILL.parse([as_for_kill.sub("--signal=", word) for word in arguments])
    words = ["signal", options["signal"]] if "signal" in options else ["kill"]
    failed = False
    with connect(options.get("addr")) as cluster:
        for job_id in ids:
            try:
                cluster.job(job_id).ctl(*words)
            except OSError as error:
                complain("uem kill", error)
                failed = True
    return int(failed)


def _summary(info: dict[str, str]) -> str:
    exit_status = info.get("exit") and f"exit={info['exit']}"
    return printable(" ".join(filter(None, [info["state"], exit_status, remark(info)])))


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
    _tell_of_end("uem status", job_id, info)
    return "success" if info["state"] == "done" else "failed"


def _tell_of_end(speaker: str, job_id: str, info: dict[str, str]) -> None:
    """Status 0 can hide that a job was killed, or that what it left running was."""
    if info["state"] != "done" or remark(info):
        complain(speaker, f"{job_id} {_summary(info)}")


def _wait_for(job: Job) -> int:
    exit_status = job.wait()
    with suppress(OSError):  # a held job is gone as soon as it ends
        _tell_of_end("uem wait", job.id, job.info())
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
