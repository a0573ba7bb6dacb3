"""`uem mount`."""

from uemfs.cli.options import ADDR, ALLOW_OTHER
from uemfs.cli.parser import Options, UemCommand
from uemfs.mount.daemon import serve


@UemCommand(
    "mount DIR",
    "Show a server's tree on an existing directory, through FUSE.\n"
    "It stays in the foreground, and unmounts on Ctrl-C or SIGTERM.",
    [ADDR, ALLOW_OTHER],
    "mkdir ~/cluster\nuem mount ~/cluster &\ncat ~/cluster/nodes/*/status",
).does
def mount(options: Options, directory: str) -> int:
    serve(directory, options.addr, options.allow_other)
    return 0
