"""What a feature adds to the shepherds of the members that use it."""

from .link import DaemonConnection
from .order import Order
from .streams import InputPipe, OutputPipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import select
    from collections.abc import Callable
    from typing import Any

    Fail = Callable[[int | None, str], None]  # with an exit status, or else the program's own

# By the field of the order that asks for it. Each is imported on demand, to keep forks cheap.
_EXTENSIONS = {
    "splices": ("uemfs.splice.shepherd", "HeldPipes"),
    "terminal": ("uemfs.terminal.shepherd", "Terminal"),
    "mpi": ("uemfs.pmi.shepherd", "PmiServer"),
    "scratch": ("uemfs.export.namespace.mounts", "OwnNamespace"),
    "slots": ("uemfs.node.shepherd.engine.notices", "Notices"),
}


class Extension:
    blocked = ""  # the stream for whose reader the program waits, if any

    def __init__(self, order: Order, link: DaemonConnection, fail: "Fail") -> None:
        self.order, self.link, self.fail = order, link, fail

    def open(self, theirs: dict[int, int]) -> None:
        """Add the program's descriptors, with the daemon's rights."""

    def before_user(self) -> None:
        """The last step with the daemon's rights. The cgroups have been made."""

    def take_streams(self, theirs: dict[int, int], outputs: OutputPipes) -> InputPipe | None:
        """Stand in for the pipes of the standard streams, with the user's rights."""

    def watch(self, poll: "select.poll") -> None:
        """Register what it waits for."""

    def on_turn(self, ready: dict[int, int]) -> None:
        """After each wait, whatever ended it."""

    def handle(self, kind: int | str, *words: "Any") -> None:
        """A message from the daemon, which may be for another extension."""

    def fault_at_exit(self) -> str:
        """Why a program that exited with status 0 has failed all the same, if it has."""
        return ""


def needs_extensions(order: Order) -> bool:
    return any(getattr(order, field) for field in _EXTENSIONS)


def load_extensions(order: Order, link: DaemonConnection, fail: "Fail") -> list[Extension]:
    """Call it while the shepherd has the daemon's rights: the user may be unable to read uemfs."""
    return [
        getattr(__import__(module, fromlist=[name]), name)(order, link, fail)
        for field, (module, name) in _EXTENSIONS.items()
        if getattr(order, field)
    ]
