"""`uem mount`."""

import argparse

from uemfs.mount.daemon import serve

_EXAMPLE = """example:
  mkdir ~/cluster
  uem mount ~/cluster &
  cat ~/cluster/nodes/*/status"""


def mount(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="uem mount",
        description="Show a server's tree on a directory, through FUSE.\n"
        "It stays in the foreground, and unmounts on Ctrl-C or SIGTERM.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("directory", metavar="DIR", help="an existing directory")
    parser.add_argument("--addr", help="the server: a socket's path, or HOST:PORT")
    parser.add_argument(
        "--allow-other", action="store_true", help="let other users in, and act as each of them"
    )
    options = parser.parse_args(arguments)
    serve(options.directory, options.addr, options.allow_other)
    return 0
