"""`uem node` and `uem registry`."""

import logging
import sys
from pathlib import Path

from uemfs.cli.parser import Misuse, Option, Options, UemCommand
from uemfs.daemon.config import Kind, credentials_of, load

_FOREGROUND = (
    " It stays in the foreground and logs to standard error."
    " SIGTERM stops it and leaves jobs running, to be adopted when it starts again."
)
_OPTIONS = [
    Option("--config FILE", "its TOML file, which may be empty"),
    Option("--check", "only check it and its certificate"),
    Option("--verbose", "log in more detail"),
]


@UemCommand(
    "node",
    "Run this host's node daemon, which runs jobs." + _FOREGROUND,
    [
        *_OPTIONS,
        Option(
            "--provided",
            "for providers: read a join bundle on standard input; SIGTERM then ends jobs too",
        ),
        Option("--detach", "with --provided: return once it has joined, and print its directory"),
        Option("--dismiss DIR", "end the provided daemon whose directory that is, and its jobs"),
    ],
    "uem node --config /etc/uemfs/node.toml",
).does
def node(options: Options) -> int:
    if (options.config is not None) + options.provided + (options.dismiss is not None) != 1:
        raise Misuse("give one of --config FILE, --provided and --dismiss DIR")
    if (options.detach and not options.provided) or (options.check and options.config is None):
        raise Misuse("--detach goes with --provided, and --check with --config")
    if options.config is None:
        from uemfs.daemon.provided import bootstrap

        if options.provided:
            return bootstrap.run(bootstrap.read_bundle(sys.stdin.buffer), options.detach)
        return bootstrap.dismiss(Path(options.dismiss))
    return _run("node", options)


@UemCommand(
    "registry",
    "Run a registry daemon, which joins nodes into a cluster." + _FOREGROUND,
    _OPTIONS,
    "uem registry --config /etc/uemfs/registry.toml",
).does
def registry(options: Options) -> int:
    if options.config is None:
        raise Misuse("--config FILE is missing")
    return _run("registry", options)


def _run(kind: Kind, options: Options) -> int:
    config = load(options.config, kind)
    if options.check:
        if (credentials := credentials_of(config)) and (warning := credentials.warning()):
            print(f"uem {kind}: {warning}", file=sys.stderr)
        return 0
    logging.basicConfig(format=f"%(asctime)s {config.name} %(levelname)s %(message)s")
    logging.getLogger("uemfs").setLevel(logging.DEBUG if options.verbose else logging.INFO)
    from uemfs.daemon.server import serve  # slow to import, so not before the file is checked

    return serve(config)
