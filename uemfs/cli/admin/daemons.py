"""`uem node` and `uem registry`."""

import logging
import sys
from pathlib import Path

from uemfs.cli.parser import Parser
from uemfs.daemon.config import Kind, credentials_of, load


def node(arguments: list[str]) -> int:
    return _run("node", "Run this host's node daemon, which runs jobs.", arguments)


def registry(arguments: list[str]) -> int:
    return _run("registry", "Run a registry daemon, which joins nodes into a cluster.", arguments)


def _run(kind: Kind, summary: str, arguments: list[str]) -> int:
    parser = Parser(
        f"uem {kind}",
        f"{summary} It stays in the foreground and logs to standard error."
        " SIGTERM stops it and leaves jobs running, to be adopted when it starts again.",
        f"uem {kind} --config /etc/uemfs/{kind}.toml",
    )
    source = parser.add_mutually_exclusive_group(required=True) if kind == "node" else parser
    about = "its TOML file, which may be empty"
    source.add_argument("--config", required=source is parser, metavar="FILE", help=about)
    parser.set_defaults(provided=False, dismiss=None, detach=False)
    if kind == "node":
        about = "for providers: read a join bundle on standard input; SIGTERM then ends jobs too"
        source.add_argument("--provided", action="store_true", help=about)
        about = "end the provided daemon whose directory that is, and its jobs"
        source.add_argument("--dismiss", metavar="DIR", help=about)
        about = "with --provided: return once it has joined, and print its directory"
        parser.add_argument("--detach", action="store_true", help=about)
    parser.add_argument("--check", action="store_true", help="only check it and its certificate")
    parser.add_argument("--verbose", action="store_true", help="log in more detail")
    options = parser.parse_args(arguments)
    if (options.detach and not options.provided) or (options.check and options.config is None):
        parser.error("--detach goes with --provided, and --check with --config")
    if options.config is None:
        from uemfs.daemon.provided import bootstrap

        if options.provided:
            return bootstrap.run(bootstrap.read_bundle(sys.stdin.buffer), options.detach)
        return bootstrap.dismiss(Path(options.dismiss))
    config = load(options.config, kind)
    if options.check:
        if (credentials := credentials_of(config)) and (warning := credentials.warning()):
            print(f"uem {kind}: {warning}", file=sys.stderr)
        return 0
    logging.basicConfig(format=f"%(asctime)s {config.name} %(levelname)s %(message)s")
    logging.getLogger("uemfs").setLevel(logging.DEBUG if options.verbose else logging.INFO)
    from uemfs.daemon.server import serve  # slow to import, so not before the file is checked

    return serve(config)
