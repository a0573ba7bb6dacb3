"""`uem top`: a live view of nodes, jobs and the queue."""

import os
from collections import deque

from uemfs.cli.options import ADDR
from uemfs.cli.parser import Option, Options, UemCommand
from uemfs.cli.ps_nodes import table
from uemfs.cli.streams import STDERR, STDIN, STDOUT, show
from uemfs.cli.top import columns
from uemfs.cli.top.poller import ClusterPoller
from uemfs.client.address import find
from uemfs.client.cluster import Cluster
from uemfs.client.session import Session
from uemfs.model.query import parse
from uemfs.model.units import parse_duration

LEAST_INTERVAL_S = 0.1
PRINTED_ROWS = 50


def _interval(text: str) -> float:
    seconds = parse_duration(f"{text}s" if text.replace(".", "").isdigit() else text)
    if seconds < LEAST_INTERVAL_S:
        raise ValueError(f"it must be at least {LEAST_INTERVAL_S}s")
    return seconds


@UemCommand(
    "top [TERMS...]",
    "Watch the nodes, the jobs and the queue; with terms, only the jobs that satisfy them.\n"
    "Tab and the arrows choose a job, Enter shows its output, k kills it, and q quits.",
    [
        Option("-d, --delay TIME", "between updates (default: 2s)", _interval, default="2s"),
        Option(
            "--once",
            f"print up to {PRINTED_ROWS} jobs of each table and exit, as without a terminal",
        ),
        ADDR,
    ],
    "uem top user=$USER",
).does
def top(options: Options, *words: str) -> int:
    terms = "/".join(words)
    parse(tuple(filter(None, terms.split("/"))))
    session = Session(find(options.addr), patience_s=0)
    with Cluster(session) as cluster:
        is_terminal = all(map(os.isatty, (STDIN, STDOUT, STDERR)))
        if options.once or not is_terminal or os.environ.get("TERM") == "dumb":
            show(_once(poller := ClusterPoller(cluster, terms)))
            if poller.missing:
                raise poller.missing
            return 0
        from uemfs.cli.top.app import Top  # slow to import

        app = Top(session, terms, options.delay)
        app.run()
        return -app.signalled or app.return_code or 0


def _once(poller: ClusterPoller) -> str:
    (listed,) = deque(poller.poll(), maxlen=1)
    snapshot = poller.read_jobs(listed.started[:PRINTED_ROWS] + listed.waiting[:PRINTED_ROWS], True)
    started, waiting = (
        [snapshot.jobs[job] for job in ids[:PRINTED_ROWS] if job in snapshot.jobs]
        for ids in (snapshot.started, snapshot.waiting)
    )
    parts = (
        (columns.nodes_title(snapshot), table(columns.NODES, list(snapshot.nodes.values()))),
        (columns.started_title(snapshot), table(columns.STARTED, started)),
        (columns.waiting_title(snapshot), table(columns.WAITING, waiting)),
    )
    return "\n\n".join(map("\n".join, parts))
