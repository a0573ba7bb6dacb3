"""`uem run`. It is started once for every job, so it imports little."""

import os
import threading

from uemfs.cli.attend import Attendant, input_is_empty
from uemfs.cli.streams import complain
from uemfs.cli.syntax import Syntax
from uemfs.client.address import find
from uemfs.client.job import Job, hold, remark, shortfall, start, verdict
from uemfs.client.session import Session

QUIET_WAIT_S = 1.0

_NAME = "uem run"
_SYNTAX = Syntax(
    "run COMMAND [ARG...]",
    "Run a command on the cluster as if it ran here: in this directory, with this\n"
    "environment and these standard streams. Signals are passed on, a second Ctrl-C\n"
    "kills it, and its exit status becomes ours.",
    {
        "--on TERMS": "what it needs, such as os=mos/cpus=4/num=2 (default: one CPU)",
        "--now": "fail if the nodes are not free, instead of waiting",
        "--label": "lead each line of output with its member's rank",
        "--failfast": "end all members as soon as one fails",
    },
    "uem run --on num=2 -- uname -n",
    verbatim_from=1,
)


def run(arguments: list[str]) -> int:
    options, argv = _SYNTAX.parse(arguments)
    terms = options.get("on", "")
    has_input = not input_is_empty()
    settings = [["transient"]] + [[verb] for verb in ("label", "failfast") if verb in options]
    if not has_input:
        settings.append(["stdin", os.devnull])

    session = Session(find(options.get("addr")))
    with hold(session, "cloud", terms) if "now" in options else await_turn(session, terms) as job:
        try:
            start(job, argv, settings)
        except OSError as error:
            return _failure_to_start(job, error)
        attendant = Attendant(job)
        status = attendant.attend(has_input)
        if status and not attendant.cut_short and (reason := remark(job.info())):
            complain(_NAME, reason)
        return status


def await_turn(session: Session, terms: str, speaker: str = _NAME) -> Job:
    notice = threading.Timer(QUIET_WAIT_S, _explain_wait, (session, terms, speaker))
    notice.daemon = True
    notice.start()
    try:
        return hold(session, "wait", terms)
    finally:
        notice.cancel()


def _explain_wait(session: Session, terms: str, speaker: str) -> None:
    try:
        if short := shortfall(session, terms):
            complain(speaker, f"waiting for a node to join, since {short}")
        else:
            complain(speaker, f"waiting for nodes ({verdict(session, terms)})")
    except OSError:
        return  # whatever it is, the waiting thread hears of it too


def _failure_to_start(job: Job, error: OSError) -> int:
    """The job's 126 or 127 if the program was at fault; any other error is our own."""
    status = job.info().get("exit")
    if not status:
        raise error
    complain(_NAME, error)
    return int(status)
