"""squeue."""

import errno
import time

from uemfs.cli.slurm.fields import JOB_FIELDS, by_letters, by_names, in_order, show_table
from uemfs.cli.slurm.parsing import Given, OptionTable, listed
from uemfs.cli.slurm.rows import JobRow, filtered, named_jobs, rows_of, selected
from uemfs.cli.slurm.site import UNENDED, SlurmSite
from uemfs.cli.slurm.values import parse_count
from uemfs.cli.streams import show

RECENT_S = 300  # for how long ended jobs are listed, like Slurm's MinJobAge

_SQUEUE = OptionTable(
    "squeue [OPTION...]",
    """A,account= r,array o,format= O,Format= i,iterate= j,jobs= job= l,long me n,name= w,nodelist=
    h,noheader p,partition= q,qos= S,sort= start t,states= u,user= users=""",
    quiet="a,all array-unique hide local noconvert v,verbose",
    refused="M,clusters= federation json L,licenses= P,priority R,reservation= s,steps? yaml",
)
_VARIABLES = {"SQUEUE_FORMAT": "format", "SQUEUE_FORMAT2": "Format", "SQUEUE_SORT": "sort"}
_VARIABLES |= {"SQUEUE_STATES": "states", "SQUEUE_USERS": "user", "SQUEUE_PARTITION": "partition"}
_FORMATS = {
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "": "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R",
}


def main(words: list[str]) -> int:
    typed, operands = _SQUEUE.parse(words, mixed=True)
    inherited = _SQUEUE.from_variables(_VARIABLES)
    if not typed.keys().isdisjoint(("format", "Format", "long", "start")):
        inherited = {k: v for k, v in inherited.items() if k.lower() != "format"}
    given, site = inherited | typed, SlurmSite()
    given["jobs"] = ",".join([given.get("jobs", ""), given.get("job", ""), *operands])
    given["user"] = site.user if "me" in given else given.get("users", given.get("user", ""))
    given["state"] = given.get("states", "PD" * ("start" in given))
    if "Format" in given and "format" not in given:
        columns = by_names(given["Format"], JOB_FIELDS)
    else:
        usual = next(form for name, form in _FORMATS.items() if name in given or not name)
        columns = by_letters(given.get("format", usual), JOB_FIELDS)
    while True:
        rows = _rows(site, given)
        if "noheader" not in given and ("long" in given or "iterate" in given):
            show(time.strftime("%a %b %d %H:%M:%S %Y"))
        show_table(columns, rows, header="noheader" not in given)
        if "iterate" not in given:
            return 0
        show("")
        time.sleep(parse_count("iterate", given["iterate"]))


def _rows(site: SlurmSite, given: Given) -> list[JobRow]:
    if ids := listed(given, "jobs"):
        jobs = named_jobs(site, ids, *[UNENDED] * (not given["state"]))
        if len(ids) == 1 and not jobs and not named_jobs(site, ids):
            raise OSError(errno.ENOENT, "slurm_load_jobs error: Invalid job id specified")
        rows = selected(site, rows_of(site, jobs, each="array" in given), ids)
    else:
        jobs = site.jobs(UNENDED)
        if {it.upper() for it in listed(given, "state")} - {"PD", "PENDING", "R", "RUNNING"}:
            ended = site.jobs(f"ended={time.time() - RECENT_S:.0f}..")
            jobs = list({it["id"]: it for it in jobs + ended}.values())
        rows = rows_of(site, jobs, each="array" in given)
    rows = filtered(rows, given)
    rows.sort(key=lambda it: (it.partition, it.state != "PENDING", float(it.info["submitted"])))
    keys = {letter: value for letter, _, value in JOB_FIELDS.values()}
    return in_order(rows, given.get("sort", ""), keys)
