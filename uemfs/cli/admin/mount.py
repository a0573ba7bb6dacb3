"""`uem mount`."""

from uemfs.cli.parser import Parser
from uemfs.mount.daemon import serve

_EXAMPLE = """\
mkdir ~/cluster
uem mount ~/cluster &
cat ~/cluster/nodes/*/status"""


def mount(arguments: list[str]) -> int:
    parser = Parser(
        "uem mount",
        "Show a server's tree on a directory, through FUSE.\n"
        "It stays in the foreground, and unmounts on Ctrl-C or SIGTERM.",
        _EXAMPLE,
        "DIR",
    )
    parser.add_argument("directory", metavar="DIR", help="an existing directory")
    about = "the server: a socket's path or HOST:PORT"
    parser.add_argument("--addr", metavar="ADDRESS", help=about)
    parser.add_argument(
        "--allow-other", action="store_true", help="let other users in, and act as each of them"
    )
    options = parser.parse_args(arguments)
    serve(options.directory, options.addr, options.allow_other)
    return 0
