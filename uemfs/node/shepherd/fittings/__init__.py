"""What only some members have: splices, a terminal, PMI."""

from ..link import Link
from ..order import Order
from .fitting import Fail, Fitting
from .pmi import Pmi
from .splices import Splices
from .terminal import Terminal


def fit(order: Order, link: Link, fail: Fail, theirs: dict[int, int]) -> list[Fitting]:
    """While the shepherd still has the daemon's rights. `theirs` gets the program's descriptors."""
    kinds = (Splices, order.splices), (Terminal, order.terminal), (Pmi, order.mpi)
    fittings: list[Fitting] = [kind(order, link, fail) for kind, is_wanted in kinds if is_wanted]
    for fitting in fittings:
        fitting.open(theirs)
    return fittings
