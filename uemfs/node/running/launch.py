"""What a node needs to know to start one member."""

import msgspec

from uemfs.model.loan import Loan
from uemfs.model.resources import Ticket
from uemfs.model.splice import Splice
from uemfs.node.shepherd.order import Rank


class Borrowing(msgspec.Struct, frozen=True):
    """What a job has exported or staged."""

    ticket: Ticket
    nodes: tuple[str, ...]
    loans: tuple[Loan, ...]

    @property
    def takes_time(self) -> bool:
        return any(loan.verb == "stage" for loan in self.loans)


class Outer(msgspec.Struct, frozen=True):
    """A job with a memory limit, in which another runs."""

    job: str
    group: str
    mem: int


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """Strings may hold lone surrogates, which stand for bytes that are not UTF-8."""

    user: str
    argv: tuple[str, ...]
    environment: dict[str, str] | None = None  # None: as after a login
    overrides: dict[str, str] = {}  # laid on top of the environment
    directory: str = ""  # "": the user's home
    umask: int = 0o022
    stdin: str | None = "/dev/null"  # None: fed by Process.feed
    stdout: str | None = None  # None: the spool
    stderr: str | None = None
    cpus: tuple[int, ...] = ()  # real ids; none: not pinned
    mem: int = 0  # bytes; 0: no limit
    group: str = ""  # members with the same key share one memory limit
    outers: tuple[Outer, ...] = ()  # whose limits hold too, the outermost first
    time_limit_s: float | None = None
    kill_grace_s: float = 5.0
    quota: int = 0  # bytes kept of each stream; 0: as many as its user's share has room for
    transient: bool = False  # output may be dropped once it has been read
    slots: tuple[tuple[int, ...], ...] = ()  # the CPUs of each; with any, it runs a task list
    wrappers: tuple[tuple[str, ...], ...] = ()  # the launcher of each slot, if any
    task_time_s: float | None = None
    failfast: bool = False  # start no task after one has failed
    splices: tuple[Splice, ...] = ()
    terminal: tuple[int, int] | None = None  # its rows and columns
    mpi: Rank | None = None
    borrowing: Borrowing | None = None
    scratch: str = ""  # where the borrowed files lie, once they have come
    start_descriptor: int = 0  # if any, the program has started only once it closes this
