"""From a launch to what its shepherd is told."""

import errno
import os

from uemfs.model.splice import Splice
from uemfs.node.running.accounts import Account
from uemfs.node.running.cgroups import CgroupPlan
from uemfs.node.running.context import add_context
from uemfs.node.running.files import MemberFiles, MemberRecord
from uemfs.node.running.launch import Launch
from uemfs.node.shepherd import wire
from uemfs.node.shepherd.order import Order
from uemfs.store.database import LEAST_FREE_BYTES

TRANSIENT_WINDOW_BYTES = 32 << 20
QUOTA_SLACK_BYTES = 64 << 10  # as in a pipe, so a program that ends just past its quota succeeds
_ENDLESS = 1 << 62


def order_for(
    files: MemberFiles,
    record: MemberRecord,
    launch: Launch,
    account: Account,
    plan: CgroupPlan,
    share: str,
    pipes: dict[Splice, int],
) -> Order:
    if not (launch.argv or launch.slots):
        raise OSError(errno.EINVAL, "the command is empty")
    order = Order()
    streams = range(len(wire.STREAMS) if launch.slots else wire.REPORTS)
    order.record, order.spools = files.record, tuple(map(files.spool, streams))
    order.mark, order.argv = record.mark, tuple(launch.argv)
    add_context(order, launch, account)
    order.umask = launch.umask & 0o777
    order.paths = launch.stdin, launch.stdout, launch.stderr
    order.cpus, order.is_unlimited = launch.cpus, not (launch.mem or launch.outers)
    order.cgroups, order.entrances, order.limits = plan.cgroups, plan.entrances, plan.limits
    order.cgroup = plan.directories[0] if plan.directories else ""
    order.memory_cgroup, order.unified = plan.memory_cgroup, plan.unified
    order.time_limit_s, order.kill_grace_s = launch.time_limit_s, launch.kill_grace_s
    order.quota, order.transient = launch.quota or _ENDLESS, launch.transient
    order.window = _window(launch, order.quota)
    order.share, order.share_name, order.reserve = share, files.socket_name, LEAST_FREE_BYTES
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


def _window(launch: Launch, quota: int) -> int:
    if not launch.transient:
        return quota + QUOTA_SLACK_BYTES
    # A task's output can be read only once all of it is in the spool.
    return quota if launch.slots else min(quota, TRANSIENT_WINDOW_BYTES)
