"""`uem mount`, and `uemfs`, which does the same for mount(8)."""

from functools import partial

from uemfs.cli.options import ADDR, ALLOW_OTHER
from uemfs.cli.parser import Option, Options, UemCommand
from uemfs.cli.streams import complain
from uemfs.client.own_job import without_self
from uemfs.mount.daemon import MountOptions, serve
from uemfs.mount.fstab import mount_in_background

_MOUNT_FAILED = 32  # mount(8)'s exit status


@UemCommand(
    "mount DIR",
    "Show a server's tree, or a part of it, on an existing directory, through FUSE.\n"
    "It stays in the foreground, and unmounts on Ctrl-C or SIGTERM.",
    [
        Option("--path PATH", "only this directory of the tree, such as views/phys", default=""),
        Option("--read-only", "refuse writes, and make no jobs"),
        ADDR,
        ALLOW_OTHER,
    ],
    "mkdir ~/cluster\nuem mount ~/cluster &\ncat ~/cluster/nodes/*/status",
).does
def mount(options: Options, directory: str) -> int:
    path = without_self(options.path.lstrip("/"))
    serve(directory, MountOptions(options.addr, path, options.read_only, options.allow_other))
    return 0


@UemCommand(
    "SOURCE DIR",
    "Mount a tree in the background, for `mount -t fuse.uemfs` and /etc/fstab. For all else,"
    " use `uem`.",
    [Option("-o, --options LIST", "of ro, rw, allow_other and cert=FILE", separator=",")],
    "mount -t fuse.uemfs -o ro head:7565/views/phys /mnt/racks",
    operand_help={"SOURCE": "HOST:PORT or a socket, and then any path in the tree"},
).does
def uemfs(options: Options, source: str, directory: str) -> int:
    has_mounted = mount_in_background(
        source, directory, options.options, partial(complain, "uemfs")
    )
    return 0 if has_mounted else _MOUNT_FAILED


uemfs.name = "uemfs"
