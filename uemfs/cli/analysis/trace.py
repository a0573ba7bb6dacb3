"""`uem trace`."""

from uemfs.cli.analysis import runs
from uemfs.cli.options import ADDR
from uemfs.cli.parser import Misuse, Option, Options, UemCommand, one_of
from uemfs.cli.refusals import refusals
from uemfs.trace import paraver, perfetto, swf
from uemfs.trace.run import TracedRun
from uemfs.trace.views import VIEWS

_SUFFIXES = {"paraver": ".prv", "perfetto": ".json", "swf": ".swf", "uemfs": ".jsonl"}


def _views(text: str) -> set[str]:
    return {one_of("--view", word, VIEWS) for word in text.replace(",", " ").split()}


@UemCommand(
    "trace [RUN]",
    "Export the jobs of the cluster, or of RUN: a saved `trace` or `history` file, or one\n"
    "from `uem simulate --trace`. Paraver gets FILE.prv, FILE.pcf and FILE.row.",
    [
        Option(
            "-o, --output FILE",
            "where to write; - is standard output, and FILE.gz is compressed",
            required=True,
        ),
        Option(
            "--format NAME",
            "paraver, perfetto, swf, or uemfs to save the run (default: by suffix)",
            choices=_SUFFIXES,
        ),
        Option(
            "--view NAME,...",
            "for Paraver and Perfetto, some of job, node and cpu (default: all)",
            _views,
            hints=lambda: VIEWS,
        ),
        *runs.FILTERS,
        ADDR,
    ],
    "uem trace --since 1h --format paraver -o today",
).does
def trace(options: Options, *sources: str) -> int:
    path, kind = runs.destination(options, _SUFFIXES)
    if options.view and kind not in ("paraver", "perfetto"):
        raise Misuse(f"the format {kind} has no views; drop --view")
    if path == "-" and kind == "paraver":
        raise Misuse("Paraver needs three files, so -o needs a name")
    views = [view for view in VIEWS if view in (options.view or VIEWS)]
    with refusals():
        lines = runs.chosen(sources[0] if sources else None, options)
        if kind == "uemfs":
            runs.write(path, lines.text(), sources)
            return runs.status(lines)
        run = TracedRun(lines)
        if kind == "paraver":
            stem = path.removesuffix(".gz").removesuffix(".prv")
            for suffix, text in paraver.export(run, views).items():
                is_packed = suffix == ".prv" and path.endswith(".gz")
                runs.write(stem + suffix + ".gz" * is_packed, text, sources)
        else:
            text = swf.export(run) if kind == "swf" else perfetto.export(run, views)
            runs.write(path, text, sources)
    runs.print_notes("trace", run)
    return runs.status(lines)
