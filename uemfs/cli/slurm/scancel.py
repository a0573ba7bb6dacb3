"""scancel."""

import errno
import re

from uemfs.cli.parser import Misuse
from uemfs.cli.slurm.parsing import Given, OptionTable, unsupported
from uemfs.cli.slurm.rows import filtered, indexes_in, rows_of
from uemfs.cli.slurm.site import UNENDED, Info, SlurmSite
from uemfs.cli.streams import complain
from uemfs.client.job import Job, hold, start
from uemfs.model.signals import parse_signal

_FILTERS = ("account", "name", "nodelist", "partition", "qos", "state", "user")
_SCANCEL = OptionTable(
    "scancel [OPTION...] [ID[_INDEX]...]",
    """A,account= b,batch f,full jobname= me n,name= w,nodelist= p,partition= q,qos= Q,quiet
    s,signal= t,state= u,user= v,verbose""",
    quiet="ctld H,hurry",
    refused="M,clusters= i,interactive R,reservation= sibling= wckey=",
)
_GONE = (errno.ENOENT, errno.ESRCH, errno.EBUSY)
# The script's own process is the one that SLURM_TASK_PID names, outside any step.
_KILL_SCRIPT = """
for file in $(grep -lszx "UEM_JOB=$UEM_JOB" /proc/[0-9]*/environ); do
    pid=${file//[^0-9]}
    grep -qszx "SLURM_TASK_PID=$pid" "$file" && ! grep -qsz ^SLURM_STEP_ID= "$file" &&
        kill "-$1" "$pid" && exit
done
exit 1
"""


def main(words: list[str]) -> int:
    given, operands = _SCANCEL.parse(words, mixed=True)
    site, status = SlurmSite(), 0
    given |= {"name": given["jobname"]} if "jobname" in given else {}
    given |= {"user": site.user} if "me" in given else {}
    if empty := [it for it in _FILTERS if it in given and not given[it].strip(", ")]:
        raise Misuse(f"--{empty[0]} is empty")  # or an unset variable would select every job
    try:
        parse_signal(given.get("signal", "KILL"))
    except ValueError:
        raise Misuse(f"Unknown job signal: {given['signal']}") from None
    ids = job_ids(site, operands)
    if not given.keys().isdisjoint(_FILTERS):
        ids = _matching(site, given, ids) if ids or not operands else []
    elif not operands:
        raise Misuse("No job identification provided")
    for job_id in ids:
        try:
            _cancel(site, Job(site.session, job_id), given)
        except OSError as error:
            is_gone = error.errno in _GONE and "signal" not in given
            if not is_gone or "verbose" in given:
                fault = f"Kill job error on job id {site.slurm_id(job_id)}: {error.strerror}"
                complain("scancel: error", fault)
            status |= not is_gone
    return status


def job_ids(site: SlurmSite, words: list[str]) -> list[str]:
    """Of words like `12`, `12_3,13` and `12_[1-5,8]`."""
    ids: list[str] = []
    for word in re.findall(r"(?:[^,\s\[]|\[[^\]]*\]?)+", " ".join(words)):
        if re.fullmatch(r"\d+(_\d+)?\.\w+", word):
            raise unsupported(f"the step {word}", "signal its srun instead")
        array, is_several, indexes = word.partition("_[")
        elements = [f"{array}_{it}" for it in indexes_in(indexes.rstrip("]"))] if is_several else []
        ids += map(site.tree_id, elements or [word])
    return ids


def _matching(site: SlurmSite, given: Given, ids: list[str]) -> list[str]:
    """Waiting jobs first, or they would start in the room that the others leave."""
    jobs = site.jobs(UNENDED)
    is_partial = not given.keys().isdisjoint(("state", "nodelist")) or any("_" in it for it in ids)
    whole = set() if is_partial else {it["id"] for it in jobs if "indexes" in it}
    found = []
    rows = filtered(rows_of(site, jobs, each=is_partial), given)
    for row in sorted(rows, key=lambda it: it.state == "PENDING")[::-1]:
        array = site.tree_id(row.array)
        own = array if array in whole else site.tree_id(row.id)
        is_allowed = ids or "user" in given or site.user in ("root", row.info["user"])
        if is_allowed and (not ids or not {own, array, row.info["id"]}.isdisjoint(ids)):
            found.append(own)
    return list(dict.fromkeys(found))


def _cancel(site: SlurmSite, job: Job, given: Given) -> None:
    name = given.get("signal", "KILL")
    if parse_signal(name) == parse_signal("KILL"):
        return job.kill()
    info = job.info()
    if "indexes" in info:
        running = site.jobs(f"array={job.id}", "state=running,stopped")
    elif info["state"] not in ("running", "stopped"):
        raise OSError(errno.ESRCH, "Job is pending execution, or has ended")
    else:
        running = [info]
    for each in running:
        target, is_script = Job(site.session, each["id"]), each["command"].startswith("batch")
        if "batch" in given and "full" not in given and is_script:
            _signal_script(site, each, name)
        elif "full" in given or not is_script:  # each srun in it passes the signal on
            target.ctl("signal", name)
        else:
            for key in "in", "beside":
                for step in site.jobs(f"{key}={target.id}", "state=running,stopped"):
                    Job(site.session, step["id"]).ctl("signal", name)
    return None


def _signal_script(site: SlurmSite, info: Info, name: str) -> None:
    """The verb `signal` would reach its children too."""
    terms = f"beside={info['id']}/name={info['nodes'].partition(',')[0]}"
    with hold(site.session, "cloud", terms) as job:
        argv = ["/bin/bash", "-pc", _KILL_SCRIPT, "scancel", str(parse_signal(name))]
        start(job, argv, [["transient"]])
        if job.wait():
            raise OSError(errno.ESRCH, "its script's process was not found")
