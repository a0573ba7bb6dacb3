"""`uem map --detach`: a task list that is left to the cluster."""

import errno
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from uemfs.cli.map.plan import MapPlan
from uemfs.cli.map.run import NAME
from uemfs.cli.streams import complain, show
from uemfs.client.job import hold, send, shortfall
from uemfs.client.session import Session


def run_detached(
    session: Session, plan: MapPlan, terms: str, settings: bytes, text: Iterator[bytes]
) -> int:
    """The job is held until it has its whole list, so that a failure here leaves nothing behind."""

    def check_input() -> None:
        if plan.refusal:
            raise plan.refusal

    if not (first := next(text, None)):
        check_input()
        raise OSError(errno.EINVAL, "there is no job, since standard input had no lines")
    with hold(session, "queue", terms, lasting=True) as job:
        send(job, settings)
        with suppress(BrokenPipeError):  # it has ended already, and its status says why
            job.run_tasks(chain([first], text))
        check_input()
        job.detach()
    try:
        show(job.id)
    except BaseException:  # nobody has its id
        job.release()
        raise
    with suppress(OSError):
        if short := shortfall(session, terms):
            complain(NAME, f"{job.id} waits for a node to join, since {short}")
    return 0
