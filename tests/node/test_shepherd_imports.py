"""Every module that a shepherd holds makes each fork dearer."""

import subprocess
import sys
from pathlib import Path

import uemfs

PROGRAM = """
import sys
sys.path.append(sys.argv[1])
import uemfs.node.shepherd.zygote
print(*sys.modules)
for module, name in uemfs.node.shepherd.extension._EXTENSIONS.values():
    getattr(__import__(module, fromlist=[name]), name)
print(*sys.modules)
"""
HEAVY = {"asyncio", "dataclasses", "msgspec", "re", "typing", "uemfs.model", "uemfs.peer"}


def test_a_shepherd_loads_features_on_demand_and_nothing_heavy():
    parent = Path(uemfs.__file__).parent.parent
    output = subprocess.check_output([sys.executable, "-I", "-S", "-c", PROGRAM, parent], text=True)
    plain, extended = (set(line.split()) for line in output.splitlines())
    others = {it for it in plain if it.startswith("uemfs") and ".shepherd" not in it}
    assert others == {"uemfs", "uemfs.node"}
    assert {"uemfs.splice.shepherd", "uemfs.pmi.shepherd"} <= extended - plain
    assert not HEAVY & extended
