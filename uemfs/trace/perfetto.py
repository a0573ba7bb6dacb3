"""The Trace Event Format, in JSON. A group of a view is a process, and a row is a thread."""

from collections.abc import Iterator, Sequence
from itertools import count

import msgspec

from uemfs.model.tags import escape
from uemfs.trace import views
from uemfs.trace.run import TracedRun
from uemfs.trace.views import Group, Span

_Event = dict[str, object]


def export(run: TracedRun, wanted: Sequence[str]) -> Iterator[str]:
    about = {"run": escape(run.title), "unix_start": run.begin, "notes": "; ".join(run.notes())}
    yield f'{{"displayTimeUnit":"ms","metadata":{_json(about)},"traceEvents":[\n'
    ids, comma = count(1), ""  # Perfetto tells threads apart by their ids alone
    for group in (it for view in wanted for it in views.VIEWS[view](run)):
        for event in _events(group, ids, run.begin):
            yield comma + _json(event)
            comma = ",\n"
    yield "\n]}\n"


def _events(group: Group, ids: Iterator[int], zero: float) -> Iterator[_Event]:
    def micros(moment: float) -> int:
        return max(round((moment - zero) * 1e6), 0)

    pid = next(ids)
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": group.label}}
    for row in group.rows:
        who = {"pid": pid, "tid": next(ids)}
        yield {"ph": "M", **who, "name": "thread_name", "args": {"name": row.label}}
        for span in row.spans:
            begin, end = micros(span.begin), micros(span.end)
            yield {"ph": "X", **who, "ts": begin, "dur": end - begin, **_described(span)}
    for it in group.events:
        reason = {"args": {"reason": it.reason}} if it.reason else {}
        when = {"ts": micros(it.time), "s": "p"}  # on the process, so that no slice hides it
        yield {"ph": "i", "pid": pid, **when, "name": it.event, **reason}
    for name, steps in group.counters.items():
        for moment, level in steps:
            yield {"ph": "C", "pid": pid, "ts": micros(moment), "name": name, "args": {"": level}}


def _described(span: Span) -> _Event:
    if it := span.stretch:
        return {"name": span.state, "args": {"cpu": it.cpu, "used_s": it.used_s}}
    line = span.job.line
    if span.state == "held":
        return {"name": span.job.label}
    facts = {"user": line.user, "cpus": line.num * line.cpus, "state": line.state}
    return {"name": span.state, **({"args": facts} if span.state != "waiting" else {})}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
