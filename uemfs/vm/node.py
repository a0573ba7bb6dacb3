"""The node's side of `boot`: the member runs this package, which then runs QEMU."""

from collections.abc import Mapping

from uemfs.node.shepherd.order import Order


def run_in_vm(order: Order, facts: Mapping[str, str], cpus: int, mem: int, descriptor: int) -> None:
    """`resources.py` reads the first three variables, and `__main__.py` the last."""
    order.argv = (facts["python"], "-I", "-m", "uemfs.vm", *order.argv)
    order.start_descriptor = descriptor
    variables = {"MAC": facts["mac"], "CPUS": cpus, "MEM": mem, "START_FD": descriptor}
    order.overrides |= {f"UEM_{key}": str(value) for key, value in variables.items()}
