"""What a shepherd asks of each of its fittings."""

from ..link import DaemonConnection
from ..order import Order
from ..streams import InputPipe, OutputPipes

TYPE_CHECKING = False
if TYPE_CHECKING:
    import select
    from collections.abc import Callable
    from typing import Any

    Fail = Callable[[int | None, str], None]  # with an exit status, or else the program's own
else:
    Fail = None


class Fitting:
    blocked = ""  # the stream for whose reader the program waits, if any

    def __init__(self, order: Order, link: DaemonConnection, fail: Fail) -> None:
        self.order, self.link, self.fail = order, link, fail

    def open(self, theirs: dict[int, int]) -> None:
        """Add the program's descriptors, with the daemon's rights."""

    def take_streams(self, theirs: dict[int, int], outputs: OutputPipes) -> InputPipe | None:
        """Stand in for the pipes of the standard streams, with the user's rights."""

    def watch(self, poll: "select.poll") -> None:
        """Register what it waits for."""

    def on_turn(self, ready: dict[int, int]) -> None:
        """After each wait, whatever ended it."""

    def obey(self, kind: int, *words: "Any") -> None:
        """A message from the daemon, which may be for another fitting."""

    def fault_at_exit(self) -> str:
        """Why a program that exited with status 0 has failed all the same, if it has."""
        return ""
