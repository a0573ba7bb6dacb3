"""The lines of one run, from a cluster or a file. A fault raises ValueError, naming the line."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import msgspec

from uemfs.client.cluster import Cluster
from uemfs.client.search import partly
from uemfs.model import trace
from uemfs.policies import logs
from uemfs.policies.logs.history_file import LineHead

UNFINISHED = ("new", "queued", "running", "stopped")

_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    str(kind.__struct_config__.tag): msgspec.json.Decoder(kind)
    for kind in (trace.JobLine, trace.NodeLine, trace.Simulation, trace.Activity)
}


class _TooNew(ValueError):
    pass


@dataclass
class Lines:
    """A line that comes twice counts once, so copies that overlap may be joined."""

    title: str
    jobs: dict[str, trace.JobLine] = field(default_factory=dict)
    nodes: list[trace.NodeLine] = field(default_factory=list)
    activities: dict[object, trace.Activity] = field(default_factory=dict)
    simulation: trace.Simulation | None = None
    damaged: int = 0
    missing: OSError | None = None  # names the homes whose unfinished jobs could not be had

    def add(self, line: trace.Line) -> None:
        match line:
            case trace.JobLine():
                key = f"{line.id} {line.submitted:.3f}"  # a new state directory uses ids again
                if line.events or key not in self.jobs or not self.jobs[key].events:
                    self.jobs[key] = line
            case trace.NodeLine():
                self.nodes.append(line)
            case trace.Activity():
                since = line.use[0].begin if line.use else None
                self.activities[line.ticket, line.node, line.origin, since, line.freed] = line
            case trace.Simulation():
                self.simulation = line

    def only(self, is_wanted: Callable[[trace.JobLine], bool]) -> Self:
        jobs = {key: job for key, job in self.jobs.items() if is_wanted(job)}
        ids = {job.id for job in jobs.values()}
        activities = {key: it for key, it in self.activities.items() if it.job in ids}
        return replace(self, jobs=jobs, activities=activities)

    def text(self) -> Iterator[str]:
        """As a file that `from_file` reads."""
        heading = [self.simulation] if self.simulation else []
        for line in (*heading, *self.nodes, *self.activities.values(), *self.jobs.values()):
            yield msgspec.json.encode(line).decode() + "\n"


def from_cluster(cluster: Cluster) -> Lines:
    """Jobs that have not ended are cut off now, and those only in `history` lack detail."""
    lines, now = Lines("the cluster"), time.time()
    unfinished, lines.missing = partly(lambda: cluster.jobs(f"state={','.join(UNFINISHED)}"))
    for info in unfinished:
        lines.add(_unfinished(info, now))
    for name in "history", "trace":
        for text in cluster.read(name).decode(errors="replace").split("\n"):
            try:
                _take(lines, text)
            except _TooNew:
                raise
            except ValueError:
                lines.damaged += 1  # the user cannot mend the cluster's copy
    return lines


def from_file(path: Path) -> Lines:
    lines = Lines("standard input" if str(path) == "-" else str(path))
    with logs.opened(path) as file:
        for number, text in enumerate(file, 1):
            try:
                _take(lines, text)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    return lines


def _take(lines: Lines, text: str) -> None:
    if not (text := text.strip().lstrip("\ufeff")) or text.startswith("#"):
        return
    if not text.startswith("{"):
        raise ValueError(
            f"{text[:40]!r} is no line of a `trace` or `history` file; for another scheduler's"
            " log, first run `uem simulate LOG --trace FILE`"
        )
    try:
        head = msgspec.json.decode(text, type=LineHead)
        if head.format != trace.FORMAT:
            known = f"is not the {trace.FORMAT} known here; upgrade uemfs"
            raise _TooNew(f"trace format {head.format} {known}")
        if decoder := _DECODERS.get(head.kind):
            lines.add(decoder.decode(text))
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"not a line of a `trace` or `history` file: {error}") from None
    except msgspec.DecodeError:
        lines.damaged += 1


def _unfinished(info: dict[str, str], now: float) -> trace.JobLine:
    started = float(info["started"]) if info["started"] else None
    return trace.JobLine(
        trace.FORMAT,
        info["id"],
        float(info["submitted"]),
        started,
        now,
        int(info["num"]),
        int(info["cpus"]),
        tuple(filter(None, info["nodes"].split(","))),
        info["user"],
        info["name"],
        info["state"],
        queue=info.get("queue", ""),
        terms=info["terms"],
    )
