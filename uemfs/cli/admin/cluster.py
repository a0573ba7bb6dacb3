"""`uem up` and `uem down`."""

import argparse
import errno
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from uemfs.cli import signals
from uemfs.cli.admin import foreground
from uemfs.cli.outputs import refuse_in_tree
from uemfs.cli.parser import Parser
from uemfs.daemon.local import mounting, plan, providing
from uemfs.daemon.local.cluster import LocalCluster
from uemfs.daemon.local.directory import ClusterDirectory, directory_mode
from uemfs.daemon.local.foreground import guarded
from uemfs.peer import places

_MAX_TMPDIR_BYTES = 24  # leaves room in a socket's path for the longest name


def up(arguments: list[str]) -> int:
    parser = _up_parser()
    arguments, asked = _provider_words(arguments, parser)
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    try:
        providers = _providers(options, asked)
        plain = int(not (options.node or providers)) if options.nodes is None else options.nodes
        described = options.node, options.racks, options.counter, options.set
        daemons = plan.plan(plain, *described, providers, options.listen)
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None
    refuse_in_tree(options.dir)
    signals.raise_first()
    with ExitStack() as stack:
        is_temporary = command and not options.dir
        path = stack.enter_context(_temporary()) if is_temporary else options.dir
        directory = ClusterDirectory(path or places.default_state_dir())
        directory.check(daemons)
        stack.enter_context(directory.locked())
        cluster = LocalCluster(directory)
        cluster.check_down()
        if command:
            stack.enter_context(guarded("down", "--dir", directory.path))
        variables = _start(cluster, daemons, options)
        if command:
            stack.callback(cluster.stop)
            stack.callback(signals.disregard)
            return foreground.run(
                command, variables | {"PATH": foreground.path_with_uem(directory)}
            )
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    return 0


def down(arguments: list[str]) -> int:
    parser = Parser(
        "uem down",
        "Stop the cluster that `uem up` started, and all its jobs. The records of the"
        " jobs stay, for the next `uem up` in that directory.",
        "uem down --dir ./cluster",
    )
    parser.add_argument("--dir", help="the directory that `uem up` was given")
    directory = ClusterDirectory(parser.parse_args(arguments).dir or places.default_state_dir())
    if not directory.is_ours():
        raise OSError(
            errno.ENOENT, f"`uem up` has made no cluster in {directory.path}; name its --dir"
        )
    LocalCluster(directory).stop()
    return 0


def _provider_words(
    arguments: list[str], parser: argparse.ArgumentParser
) -> tuple[list[str], dict[str, list[str]]]:
    """Take out what follows --slurm and --ssh, which may be other programs' options."""
    own = {name: it for it in parser._actions for name in it.option_strings}
    kept: list[str] = []
    asked: dict[str, list[str]] = {}
    words = kept
    for at, word in enumerate(arguments):
        option, joined, value = word.partition("=")
        is_value = kept and kept[-1] in own and own[kept[-1]].nargs != 0
        if word == "--" or (words is kept and not word.startswith("-") and not is_value):
            return kept + arguments[at:], asked
        if option in ("--slurm", "--ssh"):
            words = asked.setdefault(option, [])
            words += [value] * len(joined)
        else:
            # There, --nodes is surely sbatch's, and must not start daemons on a login node.
            is_sbatchs = option == "--nodes" and words is asked.get("--slurm")
            words = kept if option in own and not is_sbatchs else words
            words.append(word)
    return kept, asked


def _providers(options: argparse.Namespace, asked: dict[str, list[str]]) -> providing.Table:
    for option, words in ("--ssh", options.ssh), ("--slurm", options.slurm):
        if words is not None:  # it, or an option before it, was abbreviated
            asked[option] = words
    providers = providing.from_file(options.providers) if options.providers else {}
    if "--ssh" in asked:
        providers |= providing.for_ssh(asked["--ssh"])
    if "--slurm" in asked:
        providers |= providing.for_slurm(asked["--slurm"])
    if providers or options.node or options.nodes is not None:
        return providers
    return providing.for_surrounding_allocation()


def _start(
    cluster: LocalCluster, daemons: list[plan.PlannedDaemon], options: argparse.Namespace
) -> dict[str, str]:
    """Returns the environment variables that lead to it."""
    point = Path(os.path.realpath(options.mount)) if options.mount else None
    point = None if options.no_mount else point or cluster.directory.default_mount
    cluster.start(daemons, point, ["--allow-other"] if options.allow_other else [])
    variables = {"UEM_ADDR": str(cluster.directory.socket(plan.ROOT))}
    for warning in cluster.warnings:
        print(f"uem up: {warning}", file=sys.stderr)
    if cluster.mount_failure:
        print(f"uem up: going on without a mount: {cluster.mount_failure}", file=sys.stderr)
    elif point:
        variables["UEM_ROOT"] = str(point)
    return variables


@contextmanager
def _temporary() -> Iterator[str]:
    base = os.path.realpath(tempfile.gettempdir())
    if len(os.fsencode(base)) > _MAX_TMPDIR_BYTES and os.access("/tmp", os.W_OK):
        base = "/tmp"
    path = tempfile.mkdtemp(prefix="uem-", dir=base)
    try:
        os.chmod(path, directory_mode())
        yield path
    finally:
        if not mounting.is_mounted(ClusterDirectory(path).default_mount):
            shutil.rmtree(path, ignore_errors=True)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _up_parser() -> argparse.ArgumentParser:
    parser = Parser(
        "uem up",
        "Start a cluster of real daemons on this machine, and mount its tree. With"
        " COMMAND, run that with UEM_ADDR and UEM_ROOT set, take everything down and exit with its"
        " status. Without, print those two and leave the cluster up until `uem down`."
        " Inside a Slurm allocation, its nodes are the cluster's unless others are named.",
        "uem up --node 'name=a os=mos cpus=16' --node name=b -- bash",
        "[-- COMMAND...]",
    )
    add = parser.add_argument
    add("--nodes", type=_count, metavar="N", help="plain nodes, named n1, n2... (default: one)")
    for option, metavar, meaning in (
        ("--node", "TAGS", "one more node, like 'name=a cpus=16 mem=8G os=mos counter:licence=2'"),
        ("--counter", "NAME=N", "declare a counter on every node"),
        ("--set", "KEY=VALUE", "a key of every daemon's configuration, like lost_after=10s"),
    ):
        add(option, action="append", default=[], metavar=metavar, help=meaning)
    about = "get nodes from Slurm as jobs need them; a WORD is like time=2h, or is sbatch's"
    add("--slurm", nargs="*", metavar="WORD", help=about)
    about = "start nodes on hosts like 'n[01-16]'; a WORD is like cpus=8, or is ssh's"
    add("--ssh", nargs="+", metavar=("HOSTS", "WORD"), help=about)
    add("--providers", metavar="FILE", help="TOML with tables [providers.NAME]")
    about = "this host's address (default: loopback; all, if nodes are on other hosts)"
    add("--listen", default="", metavar="HOST", help=about)
    add("--racks", type=_count, default=0, metavar="R", help="registries between nodes and root")
    add("--dir", help="where the state is kept (default: temporary with COMMAND)")
    add("--mount", metavar="DIR", help="where to mount the tree (default: mnt in --dir)")
    add("--no-mount", action="store_true", help="do not mount it")
    add("--allow-other", action="store_true", help="let other users into the mount, as themselves")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run in the cluster")
    return parser
