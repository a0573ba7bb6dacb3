"""The Standard Workload Format, version 2.2: whole numbers, and -1 for what is unknown."""

from collections.abc import Iterable, Iterator
from math import ceil, floor, isfinite

from uemfs.model.tags import escape
from uemfs.trace.lines import UNFINISHED
from uemfs.trace.run import TracedRun

_STATUS = {"done": 1, "killed": 5}  # else 0, failed
_UNKNOWN = -1


def export(run: TracedRun) -> Iterator[str]:
    """Jobs that have not ended are left out. A run of under a second counts as one."""
    jobs = [job for job in run.jobs if job.line.state not in UNFINISHED]
    users, names, queues = (
        _numbered(getattr(job.line, key) for job in jobs) for key in ("user", "name", "queue")
    )
    zero = floor(run.begin)
    header = [
        ("Version", 2.2),
        ("Computer", "uemfs"),
        ("MaxJobs", len(jobs)),
        ("MaxRecords", len(jobs)),
        ("UnixStartTime", zero),
        ("MaxNodes", len(run.nodes) if any(it.line.num > 1 for it in jobs) else 0),
        ("MaxProcs", sum(node.size for node in run.nodes)),
        *(("Queue", f"{number} {name}") for name, number in queues.items()),
        *(("Note", note) for note in run.notes()),
    ]
    yield from (f"; {key}: {escape(str(value))}\n" for key, value in header if value)
    for number, job in enumerate(jobs, 1):
        line, times = job.line, job.times
        size = max(round((line.mean_num or line.num) * line.cpus), 1)
        fields = [
            number,
            round(line.submitted - zero),
            round(times.wait) if times else None,
            max(round(times.run), 1) if times else None,
            size if times else None,
            round(line.cpu_seconds / size) if times and line.cpu_seconds is not None else None,
            ceil(line.max_rss / 1024 / max(line.cpus, 1)) if line.max_rss else None,
            size,
            ceil(line.time) if line.time and isfinite(line.time) else None,
            ceil(line.mem / 1024 / max(line.cpus, 1)) if line.mem else None,
            _STATUS.get(line.state, 0),
            users.get(line.user),
            None,  # group
            names.get(line.name),
            queues.get(line.queue),
            *(None,) * 3,  # partition, preceding job, think time
        ]
        yield " ".join(str(_UNKNOWN if it is None else it) for it in fields) + "\n"


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(dict.fromkeys(filter(None, names)), 1)}
