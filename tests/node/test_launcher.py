import subprocess

import pytest

from uemfs.model.events import Inherited, JobSettings
from uemfs.model.resources import Ticket, Want
from uemfs.node.gpus import Gpus
from uemfs.node.grants.grant import GrantRecord
from uemfs.node.grants.orders import OrderBuilder
from uemfs.node.systems import profiles
from uemfs.node.systems.sysroot import Sysroot
from uemfs.node.systems.system import System
from uemfs.peer.messages.node import Start


@pytest.mark.parametrize(("count", "is_listed"), [(6000, True), (10_000, False)])
def test_the_list_of_nodes_never_keeps_a_program_from_starting(count, is_listed, tmp_path):
    nodes = tuple(f"compute-node-{number:05}" for number in range(count))
    ticket, amounts = Ticket("root.1", "x", 1), {"cpus": 1}
    record = GrantRecord(ticket, Want("root.1", "ada", amounts), amounts, (0,))
    start = Start(ticket, nodes, (b"true",), JobSettings(), Inherited(), {}, False)
    system = System(profiles.known({}), None, Sysroot(tmp_path, nodes[0]), (0,))
    orders = OrderBuilder(nodes[0], "socket", system, Gpus("unknown", ()), 1, 1)
    variables = orders.build(record, start, 0).overrides
    assert variables["UEM_NODES"] == (",".join(nodes) if is_listed else "")
    subprocess.run(["/bin/true"], env=variables, check=True)
