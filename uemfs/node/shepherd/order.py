"""What a daemon tells a new shepherd. Everything is resolved: a shepherd looks nothing up."""

# A cgroup's directory, and the (file, value, whether it must exist) to write in it
Cgroup = tuple[str, tuple[tuple[str, str, bool], ...]]

# A cgroup with a memory limit, its bytes, and the job whose it is unless it is the member's own
Limit = tuple[str, int, str]

# For PMI: its descriptor, the job's name and size, and how the ranks lie on the nodes
Rank = tuple[int, str, int, str]

# Soft resource limits, by the resource's number
Rlimits = tuple[tuple[int, int], ...]


class Order:
    record: str  # paths, like the next
    spools: tuple[str, ...]
    mark: int
    credentials: tuple[int, int, list[int]] | None  # uid, gid, groups; None: stay as we are
    argv: tuple[str, ...]
    environment: dict[str, str]
    directory: str
    logical_directory: str  # the caller's PWD, which may lead there through symlinks
    umask: int
    rlimits: Rlimits  # those that differ from the shepherd's
    paths: tuple[str | None, str | None, str | None]  # of descriptors 0 to 2; None: a pipe
    cpus: tuple[int, ...]
    is_unlimited: bool  # no `mem=` holds it
    cgroups: list[Cgroup]  # to make, parents first
    entrances: list[str]  # the `tasks` (v1) and `cgroup.procs` (v2) files to write to
    cgroup: str  # one that has all its processes in or beneath it, if there is any
    memory_cgroup: str  # likewise. A task engine's has one beneath it for each slot, by number
    unified: bool  # that one is of v2
    limits: list[Limit]  # the innermost first
    time_limit_s: float | None
    kill_grace_s: float
    quota: int  # the most bytes of each stream, or if it is transient those not yet dropped
    window: int  # so many bytes ahead of those dropped, the shepherd takes no more
    transient: bool
    share: str  # the user's directory for `Share`
    share_name: str  # the member's file in that
    reserve: int  # bytes of the disk that are in nobody's share
    slots: tuple[tuple[int, ...], ...]  # the CPUs of each, if the program is the task engine
    wrappers: tuple[tuple[str, ...], ...]  # the launcher of each slot, if the system has one
    task_time_s: float | None
    failfast: bool
    splices: dict[int, tuple[str, bool]]  # by descriptor: the daemon's pipe, and if it is read
    terminal: tuple[int, int] | None  # its rows and columns
    mpi: Rank | None
    scratch: str  # if any, it has a view of its own, and this is the job's directory for that
    loans: list[tuple[str, str]]  # each path in the view, and if it is exported the loan's name
    start_descriptor: int  # if any, the program has started only once it closes this
