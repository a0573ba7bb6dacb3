"""From a launch to what its shepherd is told."""

import errno
import os

from uemfs.model.splice import Splice
from uemfs.node.running.accounts import Account
from uemfs.node.running.cgroups import Plan
from uemfs.node.running.files import Files, Record
from uemfs.node.running.launch import Launch
from uemfs.node.shepherd import wire
from uemfs.node.shepherd.order import Order

TRANSIENT_WINDOW_BYTES = 32 << 20


def order_for(
    files: Files,
    record: Record,
    launch: Launch,
    account: Account,
    plan: Plan,
    pipes: dict[Splice, int],
) -> Order:
    if not (launch.argv or launch.slots):
        raise OSError(errno.EINVAL, "the command is empty")
    base = account.login_environment if launch.environment is None else launch.environment
    order = Order()
    streams = range(len(wire.STREAMS) if launch.slots else wire.REPORTS)
    order.record, order.spools = files.record, tuple(map(files.spool, streams))
    order.mark, order.credentials = record.mark, account.credentials
    order.directory = (
        os.path.join(account.home, launch.directory) if launch.directory else account.home
    )
    if "PWD" in base:  # make, among others, believes it
        base = {**base, "PWD": order.directory}
    order.argv, order.environment = tuple(launch.argv), {**base, **launch.overrides}
    order.umask = launch.umask & 0o777
    order.paths = launch.stdin, launch.stdout, launch.stderr
    order.cpus, order.mem = launch.cpus, launch.mem
    order.cgroups, order.entrances, order.oom_counter = plan[:3]
    order.time_limit_s, order.kill_grace_s = launch.time_limit_s, launch.kill_grace_s
    # A task's output can be read only once all of it is in the spool.
    narrow = launch.transient and not launch.slots
    order.window = min(launch.quota, TRANSIENT_WINDOW_BYTES) if narrow else launch.quota
    order.slots, order.task_time_s, order.failfast = (
        launch.slots,
        launch.task_time_s,
        launch.failfast,
    )
    order.wrappers = launch.wrappers
    order.splices = {
        splice.near.descriptor: (f"/proc/{os.getpid()}/fd/{pipe}", splice.is_input)
        for splice, pipe in pipes.items()
    }
    order.terminal, order.mpi = launch.terminal, launch.mpi
    order.start_descriptor = launch.start_descriptor
    loans = launch.borrowing.loans if launch.borrowing else ()
    shown = {os.fsdecode(path): it for it in loans for path in it.paths}
    order.loans = [(path, it.name if it.verb == "export" else "") for path, it in shown.items()]
    order.scratch = launch.scratch
    return order
