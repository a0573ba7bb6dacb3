"""What only some members have: splices, a terminal, PMI, tasks. Each is loaded on demand."""

from ..link import DaemonConnection
from ..order import Order
from .fitting import Fail, Fitting


def fit(order: Order, link: DaemonConnection, fail: Fail, theirs: dict[int, int]) -> list[Fitting]:
    """While the shepherd still has the daemon's rights. `theirs` gets the program's descriptors."""
    fittings: list[Fitting] = []
    if order.splices:
        from .splices import Splices

        fittings.append(Splices(order, link, fail))
    if order.terminal:
        from .terminal import Terminal

        fittings.append(Terminal(order, link, fail))
    if order.mpi:
        from .pmi import Pmi

        fittings.append(Pmi(order, link, fail))
    if order.slots:
        from .tasks import Tasks

        fittings.append(Tasks(order, link, fail))
    for fitting in fittings:
        fitting.open(theirs)
    return fittings
