"""`uem node` and `uem registry`."""

import argparse
import logging

from uemfs.daemon.config import Kind, load, policy_of


def node(arguments: list[str]) -> int:
    return _run("node", "Run this host's node daemon, which runs jobs.", arguments)


def registry(arguments: list[str]) -> int:
    return _run("registry", "Run a registry daemon, which joins nodes into a cluster.", arguments)


def _run(kind: Kind, summary: str, arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=f"uem {kind}",
        description=f"{summary} It stays in the foreground and logs to standard error."
        " SIGTERM stops it and leaves jobs running, to be adopted when it starts again.",
        epilog=f"example: uem {kind} --config /etc/uemfs/{kind}.toml",
    )
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="its TOML file, which may be empty"
    )
    parser.add_argument("--check", action="store_true", help="only check the file")
    parser.add_argument("--verbose", action="store_true", help="log in more detail")
    options = parser.parse_args(arguments)
    config = load(options.config, kind)
    if options.check:
        policy_of(config)
        return 0
    logging.basicConfig(format=f"%(asctime)s {config.name} %(levelname)s %(message)s")
    logging.getLogger("uemfs").setLevel(logging.DEBUG if options.verbose else logging.INFO)
    from uemfs.daemon.server import serve  # slow to import, so not before the file is checked

    return serve(config)
