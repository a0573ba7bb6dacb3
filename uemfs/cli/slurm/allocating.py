"""Waiting for the nodes of an srun or salloc that is in no allocation."""

import errno
import time

from uemfs.cli.run import wait_for_nodes
from uemfs.cli.slurm.request import SlurmRequest
from uemfs.cli.slurm.values import parse_count
from uemfs.client.job import Job, hold

_RETRY_S = 0.2


def allocate(request: SlurmRequest, program: str) -> Job:
    """A held job, whose home is the top registry so that it has a plain number."""
    session, terms, given = request.site.session, "/".join(request.terms), request.given
    try:
        request.require_possible()
        if "immediate" not in given:
            return wait_for_nodes(session, terms, program, lasting=True)
        deadline = time.monotonic() + parse_count("immediate", given["immediate"] or "0", 0)
        while True:
            try:
                return hold(session, "cloud", terms, lasting=True)
            except FileNotFoundError:
                if time.monotonic() >= deadline:
                    raise OSError(errno.EBUSY, "Requested nodes are busy") from None
            time.sleep(_RETRY_S)
    except OSError as error:
        raise OSError(error.errno, f"Unable to allocate resources: {error.strerror}") from None
