"""`uem report`."""

from uemfs.cli.analysis import runs
from uemfs.cli.parser import refusals
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.trace.page import as_html
from uemfs.trace.run import TracedRun
from uemfs.trace.tables import TABLES, as_csv

_SUFFIXES = {"html": ".html", "csv": ".csv"}
VALUES = {"--format": list(_SUFFIXES), "--by": list(TABLES)}  # for completion

_SYNTAX = Syntax(
    "report [RUN] [RUN]",
    "Sum up the jobs of the cluster, or of RUN: a saved `trace` or `history` file, or one\n"
    "from `uem simulate --trace`. Two are set side by side.",
    {
        "-o, --output FILE": "where to write; - is standard output",
        "--format NAME": "html or csv (default: by suffix)",
        "--by NAME": f"the rows of a CSV file: {', '.join(TABLES)} (default: job)",
        **runs.CHOICES,
    },
    "uem report fcfs.jsonl easy.jsonl -o both.html",
)


def report(arguments: list[str]) -> int:
    options, sources = _SYNTAX.parse(arguments)
    path, kind = runs.destination(options, _SUFFIXES)
    table = runs.one_of("by", options.get("by", "job"), list(TABLES))
    if kind == "html" and "by" in options:
        raise Misuse("the page has every table, and --by is for CSV; drop it")
    with refusals():
        chosen = [runs.chosen(it, options) for it in sources] or [runs.chosen(None, options)]
        read = list(map(TracedRun, chosen))
        runs.write(path, [as_html(read) if kind == "html" else as_csv(read, table)], sources)
    for run in read if kind == "csv" else ():
        runs.tell_notes("report", run)
    return max(map(runs.status, chosen))
