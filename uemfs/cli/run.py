"""`uem run`. It is started once for every job, so it imports little."""

import os
import threading

from uemfs.cli.attached import AttachedJob, input_is_empty
from uemfs.cli.options import (
    ADDR,
    EXPORT,
    NAME,
    NOW,
    VERB_OPTIONS,
    cpus_needed,
    has_cpus,
    on,
    verb_lines,
)
from uemfs.cli.parser import Misuse, Option, Options, UemCommand
from uemfs.cli.streams import complain
from uemfs.client.address import find
from uemfs.client.caller import own_directory
from uemfs.client.job import (
    Job,
    close_ended,
    hold,
    notable_reason,
    shortfall,
    start,
    why_waiting,
    with_files,
)
from uemfs.client.session import Session

QUIET_WAIT_S = 1.0

_NAME = "uem run"


@UemCommand(
    "run COMMAND [ARG...]",
    "Run a command on the cluster as if it ran here: in this directory, with this\n"
    "environment and these standard streams. Signals are passed on, a second Ctrl-C\n"
    "kills it, and its exit status becomes ours.",
    [
        on("what it needs, such as os=mos/cpus=4/num=2 (default: one CPU)"),
        NAME,
        NOW,
        *VERB_OPTIONS,
        Option("--pty", "give it a terminal, for a shell or an editor"),
        EXPORT,
        Option("--stage", "copy the program to the nodes, and choose those that can run it"),
        Option(
            "--with PATHS",
            "copy these files or directories too, with colons between them",
            separator=":",
        ),
        ADDR,
    ],
    "uem run --on num=2 -- uname -n",
    verbatim_from=1,
).does
def run(options: Options, *words: str) -> int:
    argv, terms = list(words), options.on
    if cpus_needed(options) > 1 and not has_cpus(terms):
        terms += f"/cpus={cpus_needed(options)}"
    has_input = options.pty or not input_is_empty()
    settings = [["transient"], *verb_lines(options, VERB_OPTIONS)]
    if options.name is not None:
        settings.append(["tag", f"name={options.name}"])
    if options.pty:
        from uemfs.cli.terminal import pty_command

        settings.append(pty_command())
    if not has_input:
        settings.append(["stdin", os.devnull])
    staged = [path for path in getattr(options, "with").split(":") if path]
    if options.stage:
        from uemfs.export.caller.programs import locate

        argv[0] = locate(argv[0])
        staged.insert(0, argv[0])
    terms, files = with_files(argv, terms, [_here()] if options.export else [], staged)

    session = Session(find(options.addr))
    with hold(session, "cloud", terms) if options.now else wait_for_nodes(session, terms) as job:
        try:
            start(job, argv, [*settings, *files])
        except OSError as error:
            return failure_to_start(job, error)
        attached = AttachedJob(job)
        run_attached = attached.run_with_terminal if options.pty else attached.run
        status = run_attached(has_input)
        if reason := notable_reason(attached.info):
            complain(_NAME, reason)
        if status >= 0:  # or it may still be running
            close_ended(job)
        return status


def _here() -> str:
    if directory := own_directory():
        return directory
    raise Misuse("--export shows the current directory, and this one is in the cluster's own tree")


def wait_for_nodes(session: Session, terms: str, program: str = _NAME) -> Job:
    def explain() -> None:
        try:
            if short := shortfall(session, terms):
                cause = f"waiting for a node to join, since {short}"
            else:
                cause = f"waiting for nodes ({why_waiting(session, terms)})"
        except OSError:
            return  # whatever it is, the waiting thread hears of it too
        if not notice.finished.is_set():  # or the server was only slow
            complain(program, cause)

    notice = threading.Timer(QUIET_WAIT_S, explain)
    notice.daemon = True
    notice.start()
    try:
        return hold(session, "wait", terms)
    finally:
        notice.cancel()


def failure_to_start(job: Job, error: OSError, program: str = _NAME) -> int:
    """The job's 126 or 127 if the program was at fault; any other error is our own."""
    status = job.info().get("exit")
    if not status:
        raise error
    complain(program, error)
    return int(status)
