"""A live view of nodes, jobs and the queue."""

import os
from collections import deque

from uemfs.cli.listings import table
from uemfs.cli.live import columns
from uemfs.cli.live.poller import ClusterPoller
from uemfs.cli.streams import STDERR, STDIN, STDOUT, show
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.client.address import find
from uemfs.client.cluster import Cluster
from uemfs.client.session import Session
from uemfs.model.query import parse
from uemfs.model.units import parse_duration

LEAST_INTERVAL_S = 0.1
PRINTED_ROWS = 50

_TOP = Syntax(
    "top [TERMS...]",
    "Watch the nodes, the jobs and the queue; with terms, only the jobs that satisfy them.\n"
    "Tab and the arrows choose a job, Enter shows its output, k kills it, and q quits.",
    {
        "-d, --delay TIME": "between updates (default: 2s)",
        "--once": f"print up to {PRINTED_ROWS} jobs of each table and exit, as without a terminal",
    },
    "uem top user=$USER",
)


def top(arguments: list[str]) -> int:
    options, words = _TOP.parse(arguments)
    terms, interval_s = "/".join(words), _interval(options.get("delay", "2s"))
    parse(tuple(filter(None, terms.split("/"))))
    session = Session(find(options.get("addr")), patience_s=0)
    with Cluster(session) as cluster:
        is_terminal = (
            all(map(os.isatty, (STDIN, STDOUT, STDERR))) and os.environ.get("TERM") != "dumb"
        )
        if "once" in options or not is_terminal:
            show(_once(survey := ClusterPoller(cluster, terms)))
            if survey.missing:
                raise survey.missing
            return 0
        from uemfs.cli.live.app import Top  # slow to import

        app = Top(session, terms, interval_s)
        app.run()
        return -app.signalled or app.return_code or 0


def _interval(text: str) -> float:
    try:
        seconds = parse_duration(f"{text}s" if text.replace(".", "").isdigit() else text)
    except ValueError as error:
        raise Misuse(f"--delay: {error}") from None
    if seconds < LEAST_INTERVAL_S:
        raise Misuse(f"--delay must be at least {LEAST_INTERVAL_S}s")
    return seconds


def _once(survey: ClusterPoller) -> str:
    (listed,) = deque(survey.look(), maxlen=1)
    picture = survey.examine(listed.started[:PRINTED_ROWS] + listed.waiting[:PRINTED_ROWS], True)
    started, waiting = (
        [picture.jobs[job] for job in ids[:PRINTED_ROWS] if job in picture.jobs]
        for ids in (picture.started, picture.waiting)
    )
    parts = (
        (columns.nodes_title(picture), table(columns.NODES, list(picture.nodes.values()))),
        (columns.started_title(picture), table(columns.STARTED, started)),
        (columns.waiting_title(picture), table(columns.WAITING, waiting)),
    )
    return "\n\n".join(map("\n".join, parts))
