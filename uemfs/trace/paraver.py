"""Paraver's three files. A group of a view is a task, and a row is a thread.

There is one application, since other tools that read these files know no more.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from uemfs.model.tags import escape
from uemfs.trace import views
from uemfs.trace.run import TracedRun
from uemfs.trace.views import Group, Row

MAX_OBJECTS = 65_534  # Paraver counts threads, tasks and CPUs in 16 bits, and numbers them from 1
MAX_NS = 2**63 - 1

# Paraver's own configurations take state 1 for running, and know other meanings up to 31.
STATES = {
    "": (0, "Idle", "{235,235,235}"),
    "running": (1, "Running", "{37,99,235}"),
    "waiting": (40, "Waiting", "{245,158,11}"),
    "stopped": (41, "Stopped", "{220,38,38}"),
    "allocated": (42, "Allocated, with no command", "{147,197,253}"),
    "held": (43, "Held by a job", "{13,148,136}"),
    "busy": (44, "Thread busy", "{21,128,61}"),
    "partly busy": (45, "Thread partly busy", "{134,239,172}"),
    "short of a CPU": (46, "Thread short of a CPU", "{217,70,239}"),
    "asleep": (47, "Thread asleep", "{156,163,175}"),
}
JOB, JOB_EVENT, THREAD_USE, THREAD_CPU = range(1001, 1005)
COUNTERS = {  # type, what to multiply by for a whole number, and name
    views.IN_USE: (1011, 100, "CPU in use (% of one)"),
    views.HELD: (1012, 1, "CPUs held"),
    views.THREADS: (1013, 1, "Threads"),
    views.MEMORY: (1014, 1, "Resident bytes"),
    views.WAITING: (1015, 1, "Jobs waiting"),
}

_Events = defaultdict[int, dict[int, list[int]]]  # by time and type, the values


def export(run: TracedRun, wanted: Sequence[str]) -> dict[str, Iterable[str]]:
    """The lines of each file, by suffix. ValueError if Paraver could not count it."""
    writer = _ParaverWriter(run, _groups_within_limits(run, wanted))
    return {".prv": writer.records(), ".pcf": writer.configuration(), ".row": writer.labels()}


def _groups_within_limits(run: TracedRun, wanted: Sequence[str]) -> list[Group]:
    groups: list[Group] = []
    rows = 0
    for view in wanted:
        for group in views.VIEWS[view](run):
            groups.append(group)
            if (rows := rows + len(group.rows)) > MAX_OBJECTS:
                others = ",".join(it for it in wanted if it != view) or "node"
                raise ValueError(
                    f"Paraver takes {MAX_OBJECTS:,} rows at most, and with the view by {view} this"
                    f" run has more; leave that out with --view {others}, take fewer jobs with"
                    " --since and --until, or use --format perfetto"
                )
    if not any(row.spans for group in groups for row in group.rows):
        raise ValueError("no job shows in that view, and Paraver opens no empty trace; drop --view")
    if (run.end - run.begin) * 1e9 > MAX_NS:
        raise ValueError("the run is too long for Paraver's clock; use --since and --until")
    return groups


class _ParaverWriter:
    def __init__(self, run: TracedRun, groups: list[Group]) -> None:
        self._run, self._groups = run, groups
        cpus: dict[str, set[int]] = defaultdict(set)
        for group in groups:
            if group.node:
                cpus[group.node].update(row.cpu for row in group.rows if row.cpu is not None)
        # Each task needs a node, and each node a CPU.
        self._cpus = {name: sorted(ids) or [0] for name, ids in cpus.items()} or {"none": [0]}
        self._nodes = {name: number for number, name in enumerate(self._cpus, 1)}
        pairs = ((name, cpu) for name, ids in self._cpus.items() for cpu in ids)
        self._cpu_numbers = {pair: number for number, pair in enumerate(pairs, 1)}
        names = dict.fromkeys(event.event for group in groups for event in group.events)
        self._event_numbers = {name: number for number, name in enumerate(names, 1)}

    def records(self) -> Iterator[str]:
        date = time.strftime("%d/%m/%Y at %H:%M", time.gmtime(self._run.begin))
        nodes = ",".join(str(len(ids)) for ids in self._cpus.values())
        tasks = ",".join(
            f"{len(it.rows)}:{self._nodes.get(it.node or '', 1)}" for it in self._groups
        )
        machine = f"{len(self._cpus)}({nodes}):1:{len(self._groups)}({tasks})"
        yield f"#Paraver ({date}):{self._ns(self._run.end)}_ns:{machine}\n"
        records: list[tuple[int, str]] = []
        for task, group in enumerate(self._groups, 1):
            for thread, row in enumerate(group.rows, 1):
                cpu = 0 if row.cpu is None else self._cpu_numbers[group.node or "", row.cpu]
                events = self._events_of(group) if thread == 1 else defaultdict(dict)
                records += self._row(f"{cpu}:1:{task}:{thread}", row, events)
        records.sort()
        yield from (text for _, text in records)

    def configuration(self) -> Iterator[str]:
        yield "DEFAULT_OPTIONS\n\nLEVEL THREAD\nUNITS NANOSEC\nLOOK_BACK 100\nSPEED 1\n"
        yield "FLAG_ICONS DISABLED\nNUM_OF_STATE_COLORS 1000\nYMAX_SCALE 48\n\n\n"
        yield "DEFAULT_SEMANTIC\n\nTHREAD_FUNC State As Is\n\n\nSTATES\n"
        yield from (f"{number} {name}\n" for number, name, _ in STATES.values())
        yield "\n\nSTATES_COLOR\n"
        yield from (f"{number} {colour}\n" for number, _, colour in STATES.values())
        jobs = {0: "None"} | {job.number: job.label for job in self._run.jobs}
        types: list[tuple[int, str, dict[int, str]]] = [
            (JOB, "Job", jobs),
            (JOB_EVENT, "Job event", {number: it for it, number in self._event_numbers.items()}),
            (THREAD_USE, "Thread's use of a CPU (%)", {}),
            (THREAD_CPU, "Thread's CPU, plus 1", {}),
            *((number, name, {}) for number, _, name in COUNTERS.values()),
        ]
        for number, name, values in types:
            yield f"\n\nEVENT_TYPE\n0 {number} {name}\n" + "VALUES\n" * bool(values)
            yield from (f"{value} {_label(text)}\n" for value, text in values.items())

    def labels(self) -> Iterator[str]:
        levels = {
            "CPU": [f"{node} cpu {cpu}" for node, cpu in self._cpu_numbers],
            "NODE": list(self._cpus),
            "APPL": [self._run.title],
            "TASK": [group.label for group in self._groups],
            "THREAD": [row.label for group in self._groups for row in group.rows],
        }
        for level, labels in levels.items():
            yield f"LEVEL {level} SIZE {len(labels)}\n"
            yield from (f"{_label(it)}\n" for it in labels)
            yield "\n"

    def _ns(self, moment: float) -> int:
        moment = min(max(moment, self._run.begin), self._run.end)
        return round((moment - self._run.begin) * 1e6) * 1000

    def _events_of(self, group: Group) -> _Events:
        events: _Events = defaultdict(dict)
        for event in group.events:
            values = events[self._ns(event.time)].setdefault(JOB_EVENT, [])
            values.append(self._event_numbers[event.event])
        for name, steps in group.counters.items():
            number, scale, _ = COUNTERS[name]
            for moment, level in steps:
                events[self._ns(moment)][number] = [round(level * scale)]
        return events

    def _row(self, who: str, row: Row, events: _Events) -> Iterator[tuple[int, str]]:
        """A value that a span sets falls to 0 at its end, unless the next sets it then."""
        states: list[tuple[int, int, int]] = []
        for span in row.spans:
            begin, end, state = self._ns(span.begin), self._ns(span.end), STATES[span.state][0]
            goes_on = span.stretch and states and states[-1][1:] == (begin, state)
            states.append((states.pop()[0] if goes_on else begin, end, state))
            if it := span.stretch:
                share = round(100 * it.used_s / (it.end - it.begin))
                values = {THREAD_USE: share, THREAD_CPU: it.cpu + 1}
            else:
                values = {JOB: span.job.number} if span.state == "held" else {}
            for number, value in values.items():
                events[begin][number], events[end][number] = [value], [0]
        yield from ((it[0], "1:{}:{}:{}:{}\n".format(who, *it)) for it in states)
        current: dict[int, list[int]] = {}
        for moment, kinds in sorted(events.items()):
            changed = {
                key: it for key, it in kinds.items() if key == JOB_EVENT or current.get(key) != it
            }
            current |= changed
            pairs = ":".join(f"{number}:{it}" for number, each in changed.items() for it in each)
            if pairs:
                yield moment, f"2:{who}:{moment}:{pairs}\n"


def _label(text: str) -> str:
    return escape(text).strip() or "unnamed"
