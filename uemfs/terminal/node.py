"""Asking a member's shepherd for a terminal."""

from uemfs.node.grants.grant import Grant
from uemfs.node.running.process import Process
from uemfs.node.shepherd.order import Order
from uemfs.peer.messages.node import Start


async def add_terminal(
    start: Start, grant: Grant, rank: int, order: Order, process: Process
) -> None:
    order.terminal = start.settings.pty
