"""The tree without a mount: ls, cat and write."""

import json
import os
import stat
from collections.abc import Iterable
from contextlib import closing

from uemfs.cli.options import ADDR
from uemfs.cli.parser import Option, Options, UemCommand
from uemfs.cli.streams import copy, printable, read_input, show
from uemfs.client.address import find
from uemfs.client.cluster import Cluster, connect
from uemfs.client.ctl_filter import in_own_process
from uemfs.client.own_job import without_self
from uemfs.client.search import partly
from uemfs.client.session import Session
from uemfs.client.text import command, join


@UemCommand(
    "ls [PATH]",
    "List a directory of the tree, one name a line.",
    [Option("--json", "print a JSON array with the name and type of each"), ADDR],
    "uem ls cloud/os=mos",
).does
def ls(options: Options, path: str = "") -> int:
    path = _in_tree(path)
    with closing(Session(find(options.addr))) as session:
        mode, _ = session.stat(path)
        is_directory = stat.S_ISDIR(mode)
        entries, missing = partly(lambda: session.listdir(path) if is_directory else [(path, mode)])
    if options.json:
        listed = [
            {"name": name, "type": "directory" if stat.S_ISDIR(mode) else "file"}
            for name, mode in entries
        ]
        show(json.dumps(listed, indent=2))
    elif entries:
        show("\n".join(printable(name) for name, _ in entries))
    if missing:
        raise missing
    return 0


@UemCommand(
    "cat PATH...",
    "Print files of the tree. The job of a clone will start in this directory, with\n"
    "this environment.",
    [ADDR],
    "id=$(uem cat cloud/num=2/clone)",
).does
def cat(options: Options, *paths: str) -> int:
    with connect(options.addr) as cluster:
        for path in paths:
            copy(cluster.stream(_in_tree(path)))
    return 0


@UemCommand(
    "write PATH [WORD...]",
    "Write the words as one line, or else our standard input, to a file of the tree.\n"
    "To a ctl or a clone, several words arrive as they are, with no need to quote twice.\n"
    "After `export` or `stage`, a process stays to serve the files until the job ends.",
    [Option("-a, --append", "like >> and not >: a job's stdin stays open for more"), ADDR],
    "uem write proc/$id/ctl exec uname -n",
    verbatim_from=2,
).does
def write(options: Options, path: str, *words: str) -> int:
    path = _in_tree(path)
    with Cluster(Session(find(options.addr)), in_own_process) as cluster:
        cluster.write(path, _content(path, words), append=options.append)
    return 0


def _content(path: str, words: tuple[str, ...]) -> Iterable[bytes]:
    if not words:
        return read_input()
    if len(words) > 1 and os.path.basename(path) in ("ctl", "clone"):
        return [command(*words)]
    return [os.fsencode(" ".join(words)) + b"\n"]


def _in_tree(path: str) -> str:
    """Paths start at the tree's root, which may be spelt as the mount point."""
    root = os.environ.get("UEM_ROOT", "").rstrip("/")
    return without_self(join(f"{path}/".removeprefix(f"{root}/")))
