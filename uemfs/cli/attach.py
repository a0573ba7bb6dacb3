"""`uem attach`."""

import errno
import os

from uemfs.cli.attached import AttachedJob, input_is_empty
from uemfs.cli.options import ADDR
from uemfs.cli.parser import Option, Options, UemCommand
from uemfs.cli.run import failure_to_start
from uemfs.cli.streams import STDIN, complain
from uemfs.cli.terminal import pty_command
from uemfs.client.cluster import Cluster, connect
from uemfs.client.job import hold, notable_reason, start

_NAME = "uem attach"


@UemCommand(
    "attach ID [COMMAND...]",
    "Start a shell, or the command, beside a running job of yours: on its node, in its\n"
    "directory, with its environment, and on its CPUs and GPUs even if they are all in\n"
    "use. It ends when the job does.",
    [
        Option("--node NAME", "on this one of the job's nodes (default: the first)"),
        Option("--pty", "give the command a terminal; a shell gets one if we have one"),
        ADDR,
    ],
    "uem attach head.12\nuem attach head.12 nvidia-smi",
    verbatim_from=2,
).does
def attach(options: Options, job_id: str, *words: str) -> int:
    has_terminal = options.pty or (not words and os.isatty(STDIN))
    has_input = has_terminal or not input_is_empty()
    settings = [["transient"], ["tag", "name=attach"]]
    if has_terminal:
        settings += [pty_command(), ["env", f"TERM={os.environ.get('TERM', 'dumb')}"]]
    if not has_input:
        settings.append(["stdin", os.devnull])
    with connect(options.addr) as cluster:
        terms = _terms(cluster, cluster.job(job_id).info(), options.node)
        with hold(cluster._session, "cloud", terms) as job:
            try:
                start(job, words or [os.environ.get("SHELL") or "/bin/sh"], settings)
            except OSError as error:
                return failure_to_start(job, error, _NAME)
            attached = AttachedJob(job, _NAME)
            status = (attached.run_with_terminal if has_terminal else attached.run)(has_input)
            if reason := notable_reason(attached.info):
                complain(_NAME, reason)
            return status


def _terms(cluster: Cluster, info: dict[str, str], node: str | None) -> str:
    """The servers check all this too, but cannot say as well what is wrong."""
    job, nodes = info["id"], info["nodes"].split(",")
    if "indexes" in info and "throttle" in info:
        raise OSError(errno.EINVAL, f"{job} is an array; attach to an element, as in {job}_0")
    if info["exit"] or not info["nodes"]:
        raise OSError(errno.ESRCH, f"{job} is not running: its state is {info['state']}")
    if info["user"] != cluster.read("user").decode().strip():
        raise OSError(errno.EACCES, f"{job} belongs to {info['user']}, who alone may attach to it")
    in_use = set(cluster.ls(f"wait/beside={job}"))
    if not (nodes := [it for it in nodes if it in in_use]):
        raise OSError(errno.ESRCH, f"none of the nodes of {job} is up and still runs it")
    if node and node.lower() not in nodes:
        raise OSError(errno.ENOENT, f"{job} does not run on {node}, but on {','.join(nodes)}")
    return f"beside={job}/name={node or nodes[0]}"
