"""`uem drain` and `uem resume`."""

from collections.abc import Callable, Sequence

from uemfs.cli.options import ADDR
from uemfs.cli.parser import Option, Options, UemCommand
from uemfs.cli.streams import complain
from uemfs.client.cluster import Cluster, connect


@UemCommand(
    "drain NODE...",
    "Keep new jobs off nodes, until `uem resume`. Their running jobs go on.",
    [
        Option("--move", "also move task lists, and jobs with a warn signal, to other nodes"),
        Option("--reason TEXT", "shown in each node's info"),
        ADDR,
    ],
    "uem drain --move --reason 'new disk' n12",
).does
def drain(options: Options, *nodes: str) -> int:
    def send(cluster: Cluster, node: str) -> None:
        cluster.drain(node, options.reason or "", move=options.move)

    return _for_each("drain", options, nodes, send)


@UemCommand("resume NODE...", "Let drained nodes take jobs again.", [ADDR], "uem resume n12").does
def resume(options: Options, *nodes: str) -> int:
    return _for_each("resume", options, nodes, Cluster.resume)


def _for_each(
    name: str, options: Options, nodes: Sequence[str], send: Callable[[Cluster, str], None]
) -> int:
    failed = False
    with connect(options.addr) as cluster:
        for node in nodes:
            try:
                send(cluster, node)
            except OSError as error:
                complain(f"uem {name}", error)
                failed = True
    return int(failed)
