"""`uem report`."""

from uemfs.cli.analysis import runs
from uemfs.cli.options import ADDR
from uemfs.cli.parser import Misuse, Option, Options, UemCommand
from uemfs.cli.refusals import refusals
from uemfs.trace.page import as_html
from uemfs.trace.run import TracedRun
from uemfs.trace.tables import TABLES, as_csv

_SUFFIXES = {"html": ".html", "csv": ".csv"}


@UemCommand(
    "report [RUN] [RUN]",
    "Sum up the jobs of the cluster, or of RUN: a saved `trace` or `history` file, or one\n"
    "from `uem simulate --trace`. Two are set side by side.",
    [
        Option("-o, --output FILE", "where to write; - is standard output", required=True),
        Option("--format NAME", "html or csv (default: by suffix)", choices=_SUFFIXES),
        Option(
            "--by NAME",
            f"the rows of a CSV file: {', '.join(TABLES)} (default: job)",
            choices=TABLES,
        ),
        *runs.FILTERS,
        ADDR,
    ],
    "uem report fcfs.jsonl easy.jsonl -o both.html",
).does
def report(options: Options, *sources: str) -> int:
    path, kind = runs.destination(options, _SUFFIXES)
    table = options.by or "job"
    if kind == "html" and options.by:
        raise Misuse("the page has every table, and --by is for CSV; drop it")
    with refusals():
        chosen = [runs.chosen(it, options) for it in sources] or [runs.chosen(None, options)]
        read = list(map(TracedRun, chosen))
        runs.write(path, [as_html(read) if kind == "html" else as_csv(read, table)], sources)
    for run in read if kind == "csv" else ():
        runs.print_notes("report", run)
    return max(map(runs.status, chosen))
