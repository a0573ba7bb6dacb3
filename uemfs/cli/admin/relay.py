"""`uem relay`."""

from functools import partial
from pathlib import Path

from uemfs.cli.parser import Option, Options, UemCommand
from uemfs.cli.refusals import refuse_in_tree
from uemfs.cli.streams import complain
from uemfs.client.address import find
from uemfs.daemon.relay import serve


@UemCommand(
    "relay SOCKET",
    "Serve a remote cluster on a Unix socket that only you can open, for 9P clients that have"
    " no TLS.\nIt stays in the foreground until Ctrl-C or SIGTERM.",
    [Option("--addr HOST:PORT", "the server")],
    "uem relay ~/cluster.socket --addr head:7565 &\ndiodls -s ~/cluster.socket -a views/phys",
).does
def relay(options: Options, socket: str) -> int:
    refuse_in_tree(socket)
    serve(Path(socket), find(options.addr), partial(complain, "uem relay"))
    return 0
