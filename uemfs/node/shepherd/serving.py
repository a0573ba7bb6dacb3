"""A shepherd's life: take an order, supervise that member, record its exit, and take the next.

It takes another only from the daemon that started it, and only after a plain member that ended
without incident. `own_process.py` says what it checks then.
"""

import _socket
import errno
import os

from . import wire
from .link import DaemonConnection
from .order import Order
from .own_process import OwnProcess
from .record import ExitRecord
from .supervisor import Supervisor
from .system import NOT_RUNNABLE, unexpected

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHORTAGES = {errno.ENOSPC: "the node's disk is full", errno.ENOMEM: "out of memory"}


def serve(listener: _socket.socket, process: OwnProcess) -> None:
    """If it returns without having begun a member, the daemon gives that to a new shepherd."""
    link = DaemonConnection(listener)
    link.accept()
    while True:
        messages, descriptors = link.await_start()
        if not messages:
            return
        order = Order()
        vars(order).update(messages[0][1])
        if len(descriptors) != 1 + len(order.spooled) or not process.may_serve(order):
            return
        if not _run_member(order, link, process, descriptors, messages[1:]):
            return
        for descriptor in descriptors:
            os.close(descriptor)


def _run_member(
    order: Order,
    link: DaemonConnection,
    process: OwnProcess,
    descriptors: list[int],
    messages: "list[tuple[Any, ...]]",
) -> bool:
    """Returns whether the shepherd stays."""
    record_file, stays = descriptors[0], False
    spools = dict(zip(order.spooled, descriptors[1:], strict=True))
    try:
        supervisor = Supervisor(order, link, process, record_file, spools)
    except OSError as error:
        cause = str(error) if error.filename else error.strerror
        reason = f"cannot set up the job: {_SHORTAGES.get(error.errno or 0, cause)}"
        ended = ExitRecord("failed", NOT_RUNNABLE, reason, error.errno or 0)
    except Exception as error:
        reason = f"cannot set up the job: {unexpected(error)}"
        ended = ExitRecord("failed", NOT_RUNNABLE, reason, errno.EIO)
        ended.has_survivors = True
    else:
        ended = supervisor.run(messages)
        is_clean = supervisor.is_clean and not (ended.reason or ended.has_survivors)
        stays = is_clean and not link.is_adopted and process.become_idle()
    packed = ended.pack()
    try:
        ExitRecord.write(record_file, packed)
    finally:
        link.send(wire.encode(wire.ENDED, packed, os.getpid() if stays else 0))
    if stays:
        supervisor.close()
    return stays and not link.unsent
