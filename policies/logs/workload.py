"""A log, whatever its format was."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import NamedTuple

LATEST_S = 1e11  # the year 5138; later times and longer jobs are faults, and calendars end
NO_RUN = "no run time"


class Record(NamedTuple):
    id: str
    submitted: float
    run: float
    limit: float | None  # None: the job asked for none, so its queue's limit applies
    size: int  # processors
    nodes: int | None  # None: as few as hold its processors
    user: str
    queue: str
    terms: str = ""  # where the log has them


@dataclass
class Workload:
    records: list[Record] = field(default_factory=list)
    processors: int | None = None  # the machine's, where the log says
    nodes: int | None = None
    peak: int = 0  # the most processors in use at once, where the log shows that
    zone: tzinfo | None = None
    skipped: Counter[str] = field(default_factory=Counter)  # jobs left out, by reason
    notes: Counter[str] = field(default_factory=Counter)  # what else a reader should know

    def add(self, record: Record) -> None:
        """Keep a job if it can be replayed, or count why not."""
        if not max(record.submitted, record.run, record.limit or 0, record.size) < LATEST_S:
            raise ValueError("a time or a size is too large to be true")
        if record.run <= 0:
            self.skipped[NO_RUN] += 1
        elif record.size <= 0:
            self.skipped["no processor count"] += 1
        elif record.submitted < 0:
            self.skipped["no submit time"] += 1
        elif record.limit is not None and record.limit <= 0:
            self.notes["jobs with no time asked, for which the run time stands in"] += 1
            self.records.append(record._replace(limit=record.run))
        else:
            self.records.append(record)
