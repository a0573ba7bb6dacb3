"""scontrol: changing jobs and nodes. `showing.py` has `scontrol show`."""

import errno
import signal
from collections.abc import Callable
from functools import partial

from uemfs.cli.parser import Misuse
from uemfs.cli.slurm import showing
from uemfs.cli.slurm.parsing import VERSION, Answered, Given, OptionTable, unsupported
from uemfs.cli.slurm.request import TAG, dependency_terms, priority_term
from uemfs.cli.slurm.scancel import job_ids
from uemfs.cli.slurm.site import SlurmSite, own_allocation
from uemfs.cli.slurm.values import expanded, parse_count, parse_limit, parse_mib, parse_moment
from uemfs.cli.streams import complain, show
from uemfs.client.job import Job
from uemfs.client.text import command

_SCONTROL = OptionTable(
    "scontrol [-o] show|hold|release|requeue|suspend|resume|update|ping ...",
    "o,oneliner h,help",
    quiet="a,all d,details hide local Q,quiet v,verbose",
    refused="M,clusters= federation json u,uid= yaml",
)


def main(words: list[str]) -> int:
    given, operands = _SCONTROL.parse(words, mixed=True)
    if not operands:
        raise unsupported("scontrol without a command")
    verb, *rest = operands
    if (verb := verb.lower()) == "version":
        raise Answered(VERSION)
    if verb == "show":
        return showing.show(rest, is_one_line="oneliner" in given)
    if verb not in (*_FOR_JOBS, "update", "ping"):
        raise unsupported(f"scontrol {verb}")
    site = SlurmSite()
    if verb == "ping":
        show(f"Slurmctld(primary) at {site.top} is UP")
        return 0
    if verb == "update":
        return _update(site, rest)
    if not (ids := job_ids(site, [it.lower().removeprefix("jobid=") for it in rest])):
        raise Misuse(f"too few arguments for keyword:{verb}")
    return _for_each(site, ids, _FOR_JOBS[verb])


def _for_each(site: SlurmSite, ids: list[str], act: Callable[[Job], None]) -> int:
    status = 0
    for job_id in ids:
        try:
            act(Job(site.session, job_id))
        except OSError as error:
            cause = "Invalid job id specified" if error.errno == errno.ENOENT else error.strerror
            complain("scontrol: error", f"{cause} for job {site.slurm_id(job_id)}")
            status = 1
    return status


def _waits(job: Job) -> bool:
    """Our `stop` and `start` are hold and release for such a job, and else suspend and resume."""
    info = job.info()
    if info["ended"]:
        raise OSError(errno.ESRCH, "Job has already finished")
    return info["state"] in ("new", "queued") or "indexes" in info


def _hold_or_release(verb: str, job: Job) -> None:
    if _waits(job):
        job.ctl(verb)


def _suspend_or_resume(name: str, job: Job) -> None:
    job.ctl("signal", name)


def _requeue(job: Job) -> None:
    if f"{TAG}no-requeue" in job.info():
        raise OSError(errno.EPERM, "Requested operation is presently disabled")
    # A job may requeue itself, and submitit takes the death of its scontrol for a failure.
    if own_allocation():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job.requeue()


_FOR_JOBS: dict[str, Callable[[Job], None]] = {
    "hold": partial(_hold_or_release, "stop"),
    "uhold": partial(_hold_or_release, "stop"),
    "release": partial(_hold_or_release, "start"),
    "suspend": partial(_suspend_or_resume, "STOP"),
    "resume": partial(_suspend_or_resume, "CONT"),
    "requeue": _requeue,
}


def _limit_term(text: str) -> str:
    sign = text[0] if text[:1] in ("+", "-") and text != "-1" else ""
    seconds = parse_limit(text.removeprefix(sign))
    return f"time={sign}{seconds}s" if seconds or sign else "time="


# What `update` turns each key's value into.
_TERMS: dict[str, Callable[[str], str]] = {
    "timelimit": _limit_term,
    "minmemorynode": lambda it: f"mem={parse_mib('mem', it)}M",
    "arraytaskthrottle": lambda it: f"throttle={parse_count('ArrayTaskThrottle', it, 0)}",
    "nice": priority_term,
    "starttime": lambda it: f"begin={parse_moment('begin', it, ahead=True):.0f}",
    "reqnodelist": lambda it: f"name={','.join(expanded(it))}",
}
_TAGS = {"jobname": "name", "name": "name"}
_TAGS |= {it: TAG + it for it in ("account", "comment", "qos", "dependency", "partition")}


def _update(site: SlurmSite, words: list[str]) -> int:
    if words[:1] == ["job"] and words[1:]:
        words = [f"jobid={words[1]}", *words[2:]]
    pairs: Given = {}
    for key, equals, value in (it.partition("=") for it in words):
        if not equals:
            raise Misuse(f"Invalid input: {key}")
        is_relative = key.endswith(("+", "-"))
        pairs[key.rstrip("+-").lower()] = key[-1:] * is_relative + value
    if "nodename" in pairs:
        return _update_nodes(site, pairs)
    if not (ids := job_ids(site, [pairs.pop("jobid", "") or pairs.pop("job", "")])):
        raise Misuse("No valid entity in update command; give JobId= or NodeName=")
    if unknown := [it for it in pairs if it not in _TERMS and it not in _TAGS]:
        raise unsupported(f"updating {unknown[0]}", "see `uem set`")
    terms = [_TERMS[key](value) for key, value in pairs.items() if key in _TERMS]
    tags = [f"{_TAGS[key]}={value}" for key, value in pairs.items() if key in _TAGS]
    if "dependency" in pairs:
        if "singleton" in pairs["dependency"]:
            raise unsupported("updating a dependency to singleton")
        terms += (waits := dependency_terms(site, pairs["dependency"].removeprefix("0"), ""))
        kinds = {it.partition("=")[0] for it in waits}
        terms += (f"{it}=" for it in ("after", "afterany", "afternotok") if it not in kinds)
    if name := pairs.get("partition", "").lower():
        if name not in site.queues + site.node_partitions:
            raise OSError(errno.EINVAL, "Invalid partition name specified")
        terms.append(f"{'queue' if name in site.queues else 'partition'}={name}")

    def change(job: Job) -> None:
        if terms:
            job.set(*terms)
        if tags:
            job.ctl("tag", *tags)

    return _for_each(site, ids, change)


def _update_nodes(site: SlurmSite, pairs: Given) -> int:
    verb = {"drain": "drain", "resume": "resume", "undrain": "resume", "idle": "resume"}.get(
        pairs.get("state", "").lower()
    )
    if not verb or pairs.keys() - {"nodename", "state", "reason"}:
        raise unsupported("this update of a node", "State= may be DRAIN or RESUME")
    reason = [pairs["reason"]] if verb == "drain" and pairs.get("reason") else []
    for name in expanded(pairs["nodename"]):
        site.session.write_file(f"nodes/{name}/ctl", command(verb, *reason))
    return 0
