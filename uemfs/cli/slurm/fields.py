"""The fields of a job that squeue, sacct and scontrol show, and the columns of `-o` and `-O`."""

import os
import pwd
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from uemfs.cli.slurm.parsing import unsupported
from uemfs.cli.slurm.prologue import file_name
from uemfs.cli.slurm.rows import STATES, JobRow, exit_code
from uemfs.cli.slurm.values import MIB, duration, folded, size
from uemfs.cli.streams import copy, printable

R = TypeVar("R")


class SlurmColumn(NamedTuple, Generic[R]):
    title: str
    value: Callable[[R], object]
    width: int = 0  # none
    is_right: bool = False
    after: str = ""


def moment(text: str | float, unknown: str = "N/A") -> str:
    if not text:
        return unknown
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S", time.localtime(float(text)))


def start_of(row: JobRow) -> str:
    return row.info.get("estimated_start", "") if row.state == "PENDING" else row.info["started"]


def end_of(row: JobRow) -> str | float:
    """Or when its limit will end it."""
    start, limit = start_of(row), row.info["time"]
    return row.info["ended"] or (start and limit and float(start) + float(limit))


def limit(row: JobRow, *, padded: bool = False, used_s: float = 0) -> str:
    seconds = row.info["time"]
    return duration(float(seconds) - used_s, padded=padded) if seconds else "UNLIMITED"


def cpus(row: JobRow) -> int:
    return int(row.info["cpus"]) * int(row.info["num"])


def cpu_time_s(row: JobRow) -> int:
    nodes = float(row.info.get("mean_num") or row.info["num"])
    return round(int(row.elapsed_s) * int(row.info["cpus"]) * nodes)


def memory(row: JobRow) -> str:
    return size(int(row.info["mem"]) // MIB)


def exit_pair(row: JobRow) -> str:
    return "{}:{}".format(*exit_code(row.info))


def gres(row: JobRow) -> str:
    return f"gres:gpu:{row.info['gpus']}" if int(row.info["gpus"]) else "N/A"


def resources(row: JobRow) -> str:
    nodes, mib, gpus = int(row.info["num"]), int(row.info["mem"]) // MIB, int(row.info["gpus"])
    text = f"cpu={cpus(row)}" + f",mem={size(mib * nodes)}" * bool(mib) + f",node={nodes}"
    return text + f",gres/gpu={gpus * nodes}" * bool(gpus)


def stream_path(row: JobRow, stream: str) -> str:
    """Empty unless sbatch made the job."""
    if "slurm.command" not in row.info:
        return ""
    output = row.tag("output") or ("slurm-%A_%a.out" if row.index else "slurm-%j.out")
    pattern = row.tag(stream) or (os.devnull if stream == "input" else output)
    values = {"A": row.array, "j": row.number, "u": row.info["user"], "x": row.info["name"]}
    values |= {"a": row.index if row.index.isdigit() else "4294967294"}
    values |= {"N": row.nodes[0]} if row.nodes else {}
    return os.path.join(row.info["dir"], file_name(pattern, values))


@cache
def account(user: str) -> tuple[int, int]:
    """The user's id and group; nobody's, if this host does not know the user."""
    try:
        return pwd.getpwnam(user)[2:4]
    except KeyError:
        return 65534, 65534


def group(row: JobRow) -> str:
    import grp

    try:
        return grp.getgrgid(account(row.info["user"])[1]).gr_name
    except KeyError:
        return "nobody"


def _tag(name: str) -> Callable[[JobRow], str]:
    return lambda it: it.tag(name, "(null)")


def _nodes_or_reason(row: JobRow) -> str:
    return f"({row.reason})" if row.reason != "None" else folded(row.nodes)


# By the name for `squeue -O`: its letter for `-o`, its title, and its value.
JOB_FIELDS: dict[str, tuple[str, str, Callable[[JobRow], object]]] = {
    "account": ("a", "ACCOUNT", _tag("account")),
    "arrayjobid": ("F", "ARRAY_JOB_ID", lambda it: it.array),
    "arraytaskid": ("K", "ARRAY_TASK_ID", lambda it: it.index or "N/A"),
    "batchhost": ("B", "EXEC_HOST", lambda it: it.nodes[0] if it.nodes else "n/a"),
    "command": ("o", "COMMAND", lambda it: it.tag("command", it.info["command"]) or "(null)"),
    "comment": ("k", "COMMENT", _tag("comment")),
    "cpus-per-task": ("", "CPUS_PER_TASK", lambda it: it.tag("cpus-per-task", "1")),
    "dependency": ("E", "DEPENDENCY", _tag("dependency")),
    "endtime": ("e", "END_TIME", lambda it: moment(end_of(it))),
    "exit_code": ("", "EXIT_CODE", lambda it: exit_code(it.info)[0] << 8 | exit_code(it.info)[1]),
    "feature": ("f", "FEATURES", _tag("constraint")),
    "groupid": ("G", "GROUP", lambda it: account(it.info["user"])[1]),
    "groupname": ("g", "GROUP", group),
    "jobarrayid": ("i", "JOBID", lambda it: it.id),
    "jobid": ("A", "JOBID", lambda it: it.number),
    "mincpus": ("c", "MIN_CPUS", lambda it: it.info["cpus"]),
    "minmemory": ("m", "MIN_MEMORY", memory),
    "name": ("j", "NAME", lambda it: it.info["name"]),
    "nice": ("y", "NICE", lambda it: -int(it.info.get("priority") or 0)),
    "nodelist": ("N", "NODELIST", lambda it: folded(it.nodes)),
    "numcpus": ("C", "CPUS", cpus),
    "numnodes": ("D", "NODES", lambda it: it.info["num"]),
    "numtasks": ("", "TASKS", lambda it: it.tag("ntasks", "1")),
    "partition": ("P", "PARTITION", lambda it: it.partition),
    "priority": ("p", "PRIORITY", lambda it: it.info.get("priority") or 0),
    "prioritylong": ("Q", "PRIORITY", lambda it: it.info.get("priority") or 0),
    "qos": ("q", "QOS", _tag("qos")),
    "reason": ("r", "REASON", lambda it: it.reason),
    "reasonlist": ("R", "NODELIST(REASON)", _nodes_or_reason),
    "reservation": ("v", "RESERVATION", lambda it: "(null)"),
    "restartcnt": ("", "RESTART_COUNT", lambda it: int(it.info["attempt"]) - 1),
    "schednodes": ("Y", "SCHEDNODES", lambda it: "(null)"),
    "starttime": ("S", "START_TIME", lambda it: moment(start_of(it))),
    "state": ("T", "STATE", lambda it: it.state),
    "statecompact": ("t", "ST", lambda it: STATES[it.state]),
    "stderr": ("", "STDERR", lambda it: stream_path(it, "error")),
    "stdout": ("", "STDOUT", lambda it: stream_path(it, "output")),
    "submittime": ("V", "SUBMIT_TIME", lambda it: moment(it.info["submitted"])),
    "timeleft": ("L", "TIME_LEFT", lambda it: limit(it, used_s=it.elapsed_s)),
    "timelimit": ("l", "TIME_LIMIT", limit),
    "timeused": ("M", "TIME", lambda it: duration(it.elapsed_s)),
    "tres-alloc": ("", "TRES_ALLOC", resources),
    "tres-per-node": ("b", "TRES_PER_NODE", gres),
    "userid": ("U", "UID", lambda it: account(it.info["user"])[0]),
    "username": ("u", "USER", lambda it: it.info["user"]),
    "workdir": ("Z", "WORK_DIR", lambda it: it.info["dir"]),
}

Fields = Mapping[str, tuple[str, str, Callable[[R], object]]]


def by_letters(form: str, fields: Fields[R]) -> list[SlurmColumn[R]]:
    """The columns of a format like `%.18i %j`."""
    letters = {letter: (title, value) for letter, title, value in fields.values()}
    lead, *pieces = re.split(r"%(\.?)(\d{0,4})(all\b|[^\d.]|$)", form)
    columns: list[SlurmColumn[R]] = [SlurmColumn("", lambda _: "", after=lead)] * bool(lead)
    for dot, width, letter, after in zip(*[iter(pieces)] * 4, strict=True):
        if not letter or letter not in letters:
            raise unsupported(f"the field %{letter}")
        columns.append(SlurmColumn(*letters[letter], int(width or 0), bool(dot), after))
    return columns


def by_names(form: str, fields: Fields[R]) -> list[SlurmColumn[R]]:
    """The columns of a format like `JobID:.10,Name:|`."""
    columns = []
    for part in filter(None, form.split(",")):
        name, colon, rest = part.partition(":")
        if name.lower() not in fields:
            raise unsupported(f"the field {name}")
        _, dot, width, after = re.split(r"^(\.?)(\d{0,4})", rest, maxsplit=1)
        _, title, value = fields[name.lower()]
        columns.append(
            SlurmColumn(title, value, int(width or 0) if colon else 20, bool(dot), after)
        )
    return columns


def show_table(columns: Sequence[SlurmColumn[R]], rows: Iterable[R], *, header: bool) -> None:
    """A value is cut at its column's width."""
    form = "".join(
        (f"%{'' if it.is_right else '-'}{it.width}.{it.width}s" if it.width else "%s")
        + it.after.replace("%", "%%")
        for it in columns
    )
    values = [it.value for it in columns]
    lines = [form % tuple(it.title for it in columns)] if header else []
    show_lines(lines + [form % tuple([printable(str(it(row))) for it in values]) for row in rows])


def show_lines(lines: Iterable[str]) -> None:
    copy(["".join(f"{it}\n" for it in lines).encode(errors="surrogateescape")])


def in_order(rows: list[R], order: str, keys: Mapping[str, Callable[[R], object]]) -> list[R]:
    """By a `--sort` like `P,-t`. Numbers within a value compare as numbers."""
    for part in reversed(list(filter(None, order.split(",")))):
        if not (key := keys.get(part.lstrip("+-"))):
            raise unsupported(f"sorting by {part}")
        ranked = [(re.split(r"(\d+)", str(key(row))), row) for row in rows]
        ranked.sort(
            key=lambda it: [part.zfill(20) if part.isdigit() else part for part in it[0]],
            reverse=part.startswith("-"),
        )
        rows = [row for _, row in ranked]
    return rows
