"""salloc. Its job is a script that waits to be told the command's status, and exits with it."""

import errno
import os
import subprocess
from contextlib import suppress
from shlex import quote

from uemfs.cli import signals
from uemfs.cli.signals import signal
from uemfs.cli.slurm.allocating import allocate
from uemfs.cli.slurm.job_options import SALLOC, SALLOC_VARIABLES, layered
from uemfs.cli.slurm.parsing import unsupported
from uemfs.cli.slurm.prologue import Prologue, restrict_environment
from uemfs.cli.slurm.request import SlurmRequest, directory_of
from uemfs.cli.slurm.site import SlurmSite
from uemfs.cli.streams import complain
from uemfs.client.job import start
from uemfs.model.placeholders import filled

_HOLDER = b'#!/bin/sh\nread status\nexit "${status:-0}"\n'


def main(words: list[str]) -> int:
    typed, argv = SALLOC.parse(words)
    given, site = layered(SALLOC.from_variables(SALLOC_VARIABLES), typed), SlurmSite()
    if "signal" in given:
        raise unsupported("--signal for salloc", "give it to sbatch or srun")
    if not os.path.isdir(directory := directory_of(given)):
        raise OSError(errno.ENOENT, f"chdir({directory}): No such file or directory")
    request = SlurmRequest(site, given, os.path.basename(argv[0]) if argv else "interactive")
    SALLOC.note_ignored(given, *request.ignored)

    def say(news: str) -> None:
        if "quiet" not in given:
            complain("salloc", f"{news} job allocation {site.slurm_id(job.id)}")

    with allocate(request, "salloc") as job:
        site.session.write_file(f"proc/{job.id}/script", _HOLDER)
        start(job, [], [request.tags(), ["dir", "/"]], verb="batch")
        say("Granted")
        if "no-shell" in given:
            job.detach()
            return 0
        info, prologue = job.info(), Prologue()
        prologue.add(f"UEM_JOB={job.id} UEM_NODES={quote(info['nodes'])}")
        prologue.describe_job(request, info["cpus"])
        prologue.add("unset UEM_JOB UEM_NODES")
        restrict_environment(given, is_new_job=True)
        os.environ["UEM_ADDR"] = site.session.address
        shell = ["/bin/bash", "-pc", f'{filled(str(prologue), {})}\nexec "$@"', "salloc"]
        argv = argv or [os.environ.get("SHELL") or "/bin/sh"]
        signals.handle([signal.SIGINT, signal.SIGQUIT], lambda _: None)  # they are the command's
        status = subprocess.call([*shell, *argv], cwd=directory)
        status = 128 - status if status < 0 else status
        say("Relinquishing")
        with suppress(OSError):  # it has been cancelled, or has reached its limit
            job.feed(f"{status}\n".encode())
            job.wait()
        return status
