"""The report: one page, which holds its data, style and script, and may fetch nothing."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from string import Template

import msgspec

from uemfs.model import tags
from uemfs.trace import tables, views
from uemfs.trace.intervals import Steps
from uemfs.trace.run import TracedRun

_SCRIPTS = "words.js", "tables.js", "charts.js", "page.js"


def as_html(runs: Sequence[TracedRun]) -> str:
    parts = files("uemfs.trace")
    script = "".join(parts.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    data = msgspec.json.encode(list(map(_data, runs))).decode()
    return Template(parts.joinpath("page.html").read_text("utf-8")).substitute(
        title=escape(" and ".join(tags.escape(run.title) for run in runs)),
        style=parts.joinpath("page.css").read_text("utf-8"),
        data=data.replace("<", "\\u003c"),  # so that no name can end the element
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _data(run: TracedRun) -> dict[str, object]:
    """Times on a chart count from the run's beginning."""
    series = {"waiting": run.count("waiting")}
    series |= {figure: run.total(figure) for figure in ("offered", "reserved", "in_use")}
    timelines = {"node": _by_node(run)} | ({"CPU": _by_cpu(run)} if run.is_measured else {})
    return {
        "title": tags.escape(run.title),
        "notes": list(run.notes()),
        "begin": run.begin,
        "length": run.end - run.begin,
        "tables": {
            name: _columns(make(run)) for name, make in tables.TABLES.items() if name != "time"
        },
        "series": {name: _flat(steps, run.begin) for name, steps in series.items()},
        "timelines": {name: list(bands) for name, bands in timelines.items()},
    }


def _columns(rows: Iterable[tables.Row]) -> dict[str, list[tables.Cell]]:
    columns: dict[str, list[tables.Cell]] = {}
    for row in rows:
        for name, cell in row.items():
            columns.setdefault(name, []).append(tables.short(cell))
    return columns


def _flat(steps: Steps, zero: float) -> list[tables.Cell]:
    return [tables.short(it) for moment, level in steps for it in (moment - zero, level)]


def _by_node(run: TracedRun) -> Iterator[dict[str, object]]:
    for node in run.nodes:
        blocks = (
            (attempt.job.number, attempt.begin, attempt.end, *lanes)
            for attempt in node.attempts
            for lanes in attempt.lanes
        )
        yield _band(node.name, node.lanes, blocks, run.begin)


def _by_cpu(run: TracedRun) -> Iterator[dict[str, object]]:
    for group in views.by_cpu(run):
        for cpu, same in groupby(group.rows, lambda row: row.cpu):
            rows = list(same)
            blocks = (
                (it.job.number, it.begin, it.end, lane, 1)
                for lane, row in enumerate(rows)
                for it in row.spans
            )
            yield _band(f"{group.node} cpu {cpu}", len(rows), blocks, run.begin)


def _band(
    label: str, lanes: int, blocks: Iterable[tuple[int, float, float, int, int]], zero: float
) -> dict[str, object]:
    """Five numbers a block: the job's row in its table, begin, end, first lane, and lanes."""
    flat = [
        tables.short(it)
        for job, begin, end, first, count in blocks
        for it in (job - 1, begin - zero, end - zero, first, count)
    ]
    return {"label": label, "lanes": lanes, "blocks": flat}
