"""`uem submit`."""

from contextlib import suppress

from uemfs.cli import signals
from uemfs.cli.options import ADDR, NAME, on
from uemfs.cli.parser import Option, Options, UemCommand, whole
from uemfs.cli.streams import complain, show
from uemfs.client.cluster import connect


@UemCommand(
    "submit COMMAND [ARG...]",
    "Queue a command and print its job id. It will start in this directory, with this\n"
    "environment and no input.",
    [
        on("what it needs, such as os=mos/cpus=4/time=2h (default: one CPU)"),
        NAME,
        Option("--retry N", "if it fails or is lost, run it again up to N times", whole(0)),
        Option("--stdout PATH", "write its output to a file on the node instead of the spool"),
        Option("--stderr PATH", "the same for its standard error"),
        ADDR,
    ],
    "id=$(uem submit --on cpus=4/time=2h -- ./simulate --steps 1000)",
    verbatim_from=1,
).does
def submit(options: Options, *argv: str) -> int:
    settings = {key: getattr(options, key) for key in ("on", "name", "retry", "stdout", "stderr")}
    with connect(options.addr) as cluster:
        job = None
        try:
            with signals.SignalsDelayed(may_hang=True):
                job = cluster.submit(argv, **settings)
            show(job.id)
        except BaseException:
            if job:  # nobody has its id
                job.release()
            raise
        with suppress(OSError):  # the job is queued, whatever becomes of this warning
            if short := cluster.shortfall(options.on):
                complain("uem submit", f"{job.id} waits for a node to join, since {short}")
    return 0
