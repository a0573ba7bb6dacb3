"""sacct. It knows the jobs that are still in the tree, and the rest from `history`."""

import time
from collections.abc import Callable

from uemfs.cli.parser import Misuse
from uemfs.cli.slurm import fields
from uemfs.cli.slurm.fields import moment, show_lines
from uemfs.cli.slurm.parsing import Answered, Given, OptionTable, listed, unsupported
from uemfs.cli.slurm.rows import JobRow, filtered, named_jobs, rows_of, selected
from uemfs.cli.slurm.site import Info, SlurmSite
from uemfs.cli.slurm.values import duration, folded, parse_moment
from uemfs.cli.streams import printable
from uemfs.model.names import split_element

_SACCT = OptionTable(
    "sacct [OPTION...]",
    """A,accounts= X,allocations a,allusers array b,brief delimiter= E,endtime= o,format= fields=
    e,helpformat j,jobs= job= l,long name= N,nodelist= n,noheader p,parsable P,parsable2
    r,partition= q,qos= S,starttime= s,state= u,user= uid= units=""",
    quiet="L,allclusters M,clusters= c,completion D,duplicates local noconvert v,verbose",
    refused="B,batch-script env-vars f,file= json i,nnodes= I,ncpus= T,truncate yaml",
    lists="accounts fields format job jobs name partition qos state uid user",
)
_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,"
    "ReqMem",
}


def _peak_kib(row: JobRow) -> str:
    peak = row.info.get("mem_peak") or row.info.get("max_rss")
    return f"{int(peak) // 1024}K" if peak else ""


def _cpu_time(row: JobRow) -> str:
    seconds = sum(float(row.info.get(it) or 0) for it in ("cpu_seconds", "inner_cpu_seconds"))
    if not 0 < seconds < 3600:
        return duration(seconds, padded=True)
    return f"{int(seconds // 60):02}:{seconds % 60:06.3f}"


def _started(row: JobRow) -> str:
    return "" if row.state == "PENDING" else row.info["started"]


def _limit_minutes(row: JobRow) -> object:
    return round(float(row.info["time"]) / 60) if row.info["time"] else "UNLIMITED"


# The width is negative for a column that is set to the left.
_FIELDS: dict[str, tuple[int, Callable[[JobRow], object]]] = {
    "Account": (10, lambda it: it.tag("account")),
    "AllocCPUS": (10, fields.cpus),
    "AllocNodes": (10, lambda it: len(it.nodes)),
    "AllocTRES": (10, lambda it: fields.resources(it) if it.nodes else ""),
    "Cluster": (10, lambda it: it.info["id"].rpartition(".")[0]),
    "Comment": (14, lambda it: it.tag("comment")),
    "Constraints": (19, lambda it: it.tag("constraint")),
    "CPUTime": (10, lambda it: duration(fields.cpu_time_s(it), padded=True)),
    "CPUTimeRAW": (10, fields.cpu_time_s),
    "DerivedExitCode": (15, fields.exit_pair),
    "Elapsed": (10, lambda it: duration(it.elapsed_s, padded=True)),
    "ElapsedRaw": (10, lambda it: int(it.elapsed_s)),
    "Eligible": (19, lambda it: moment(it.info.get("begin") or it.info["submitted"])),
    "End": (19, lambda it: moment(it.info["ended"], "Unknown")),
    "ExitCode": (8, fields.exit_pair),
    "GID": (6, lambda it: fields.account(it.info["user"])[1]),
    "Group": (9, fields.group),
    "JobID": (-12, lambda it: it.id),
    "JobIDRaw": (-12, lambda it: it.number),
    "JobName": (10, lambda it: it.info["name"]),
    "MaxRSS": (10, _peak_kib),
    "NCPUS": (10, fields.cpus),
    "NNodes": (8, lambda it: it.info["num"]),
    "NodeList": (15, lambda it: folded(it.nodes) or "None assigned"),
    "NTasks": (8, lambda it: it.tag("ntasks", "1")),
    "Partition": (10, lambda it: it.partition),
    "Priority": (10, lambda it: it.info.get("priority") or 0),
    "QOS": (10, lambda it: it.tag("qos")),
    "Reason": (22, lambda it: it.reason),
    "ReqCPUS": (8, fields.cpus),
    "ReqMem": (10, fields.memory),
    "ReqNodes": (8, lambda it: it.info["num"]),
    "ReqTRES": (10, fields.resources),
    "Start": (19, lambda it: moment(_started(it), "Unknown")),
    "State": (10, lambda it: it.state),
    "Submit": (19, lambda it: moment(it.info["submitted"])),
    "Timelimit": (10, lambda it: fields.limit(it, padded=True)),
    "TimelimitRaw": (12, _limit_minutes),
    "TotalCPU": (10, _cpu_time),
    "UID": (6, lambda it: fields.account(it.info["user"])[0]),
    "User": (9, lambda it: it.info["user"]),
    "WorkDir": (20, lambda it: it.info.get("dir", "")),
    # These are not measured.
    **dict.fromkeys(
        ("AveCPU", "AveRSS", "AveVMSize", "MaxVMSize", "MaxDiskRead", "MaxDiskWrite", "SystemCPU"),
        (10, lambda it: ""),
    ),
    "UserCPU": (10, lambda it: ""),
}
_OF_JOBS_ONLY = ("Partition", "User", "Group", "UID", "GID", "QOS", "Timelimit", "TimelimitRaw")
_SIZES = ("MaxRSS", "ReqMem")


def main(words: list[str]) -> int:
    typed, operands = _SACCT.parse(words, mixed=True)
    given = _SACCT.from_variables({"SACCT_FORMAT": "format"}) | typed
    if operands:
        raise Misuse(f"Unknown arguments: {' '.join(operands)}")
    if "helpformat" in given:
        raise Answered("\n".join(sorted(_FIELDS)))
    form = next((it for name, it in _FORMATS.items() if name in given), "")
    form = typed.get("fields") or typed.get("format") or form or given.get("format") or _USUAL
    form = ",".join(_FIELDS) if form.lower() == "all" else form
    columns = [_column(it) for it in form.replace(" ", ",").split(",") if it]
    names, table = [name for name, _ in columns], []
    for row in _rows(SlurmSite(), given):
        cells = {it: printable(str(_FIELDS[it][1](row))) for it in names}
        if unit := given.get("units", "")[:1].upper():
            cells |= {it: _in_unit(cells[it], unit) for it in _SIZES if it in cells}
        table.append([cells[it] for it in names])
        if "allocations" not in given and row.nodes and "slurm.command" in row.info:
            cells |= dict.fromkeys(_OF_JOBS_ONLY, "") | {"JobName": "batch"}
            cells |= {"JobID": f"{row.id}.batch", "JobIDRaw": f"{row.number}.batch"}
            table.append([cells[it] for it in names])
    table = table if "noheader" in given else [names, *table]
    if "parsable" in given or "parsable2" in given:
        gap = given.get("delimiter", "|")
        show_lines(gap.join(it) + gap * ("parsable2" not in given) for it in table)
        return 0
    if "noheader" not in given:
        table.insert(1, ["-" * abs(width) for _, width in columns])
    show_lines("".join(map(_cell, it, (width for _, width in columns))) for it in table)
    return 0


def _column(text: str) -> tuple[str, int]:
    """A field's name may be cut short, and have a width after `%`."""
    word, _, width = text.partition("%")
    names = sorted((it for it in _FIELDS if it.lower().startswith(word.lower())), key=len)
    if not word or not names or (width and not width.removeprefix("-")[:5].isdecimal()):
        raise unsupported(f"the field {text!r}", "--helpformat lists the fields")
    return names[0], int(width[:5]) if width else _FIELDS[names[0]][0]


def _cell(text: str, width: int) -> str:
    text = text if len(text) <= abs(width) else text[: abs(width) - 1] + "+"
    return (text.rjust(width) if width > 0 else text.ljust(-width)) + " "


def _in_unit(text: str, unit: str) -> str:
    if unit not in "KMGTP":
        raise Misuse(f"Invalid unit type {unit!r}")
    if text in ("", "0"):
        return text
    value = int(text[:-1]) * 1024.0 ** ("KMGTP".index(text[-1]) - "KMGTP".index(unit))
    return f"{value:.2f}".removesuffix(".00") + unit


def _rows(site: SlurmSite, given: Given) -> list[JobRow]:
    """Without ids or a start, those since midnight."""
    ids = listed(given, "jobs") + listed(given, "job")
    ids = [it.partition(".")[0] if it[0].isdigit() else it for it in ids]  # without a step
    since = parse_moment("starttime", given.get("starttime", "today"), ahead=False)
    until = parse_moment("endtime", given["endtime"], ahead=False) if "endtime" in given else None
    if ids:
        rows = rows_of(site, _with_released(site, ids), each="array" in given)
        rows = selected(site, rows, ids)
    else:
        rows = rows_of(site, _since(site, since), each="array" in given)
    if "starttime" in given:
        rows = [it for it in rows if float(it.info["ended"] or time.time()) >= since]
    if until:
        rows = [it for it in rows if float(it.info["submitted"]) <= until]
    user = (
        given.get("user") or given.get("uid") or ("" if ids or site.user == "root" else site.user)
    )
    tests = {"user": "" if "allusers" in given else user, "account": given.get("accounts", "")}
    rows = filtered(rows, given | tests)
    return sorted(rows, key=lambda it: (len(it.array), it.array, it.index.zfill(12).rjust(99)))


def _since(site: SlurmSite, since: float) -> list[Info]:
    from uemfs.client.history import jobs_since  # slow to import

    # The history has no counts for an array, and its elements have lines of their own.
    return [
        it for it in jobs_since(site.session, "", since) if "tasks" in it or "indexes" not in it
    ]


def _with_released(site: SlurmSite, ids: list[str]) -> list[Info]:
    """The history is long, so it is read only if a job or an element is no longer in the tree."""
    jobs = named_jobs(site, ids)
    wanted = {split_element(site.tree_id(it))[0] for it in ids}
    ended = sum(int(it["tasks_done"]) + int(it["tasks_failed"]) for it in jobs if "indexes" in it)
    if wanted <= {it["id"] for it in jobs} and ended <= sum("index" in it for it in jobs):
        return jobs
    return [it for it in _since(site, 0) if it["id"] in wanted or it.get("array") in wanted]
