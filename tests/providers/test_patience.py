"""When a provider's allocations are given up, and when it is asked for no more."""

import os
import signal
import time
from pathlib import Path

import pytest
import tomlkit

from harness.cluster import Cluster
from harness.waiting import eventually

SCRIPT = Path(__file__).parents[2] / "examples/logical_node.sh"
LOST_AFTER_S = 5

# Like an squeue that fails, then gives an incomplete listing, and then recovers.
FORGETFUL = """
from uemfs.registry.providers.command import CommandProvider
from uemfs.registry.providers.interface import Progress

class Forgetful(CommandProvider):
    def follow(self, allocations):
        work = self.settings.directory
        if not (work / "forget").exists():
            raise OSError(0, "the controller does not answer")
        if (work / "forgotten").exists():
            (work / "recovered").touch()
            return {}
        (work / "forgotten").touch()
        return {it.name: Progress("missing", "it is forgotten") for it in allocations}
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("patience")


@pytest.fixture(scope="module")
def site(work):
    usual = {"start": f"{SCRIPT} start", "stop": f"{SCRIPT} stop", "backoff": "0.05s"}
    liar = {"start": f"sed s/promised/other/ | {SCRIPT} start", "tags": "promised"}
    tables = {"forgetful": usual, "command": usual | liar}
    (work / "providers.toml").write_text(tomlkit.dumps({"providers": tables}))
    (work / "forgetful.py").write_text(FORGETFUL)
    (about := work / "forgetful-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: forgetful\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[uemfs.providers]\nforgetful = forgetful:Forgetful")
    options = f"--providers={work}/providers.toml", f"--set=lost_after={LOST_AFTER_S}s"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(work), prepend=os.pathsep)
        with Cluster(mount=False, options=options) as cluster:
            yield cluster


def test_nodes_that_do_not_suit_are_not_asked_for_without_end(site):
    job = site.start("exec true", on="promised", directory="queue")
    words = "does not satisfy promised; after 3 such allocations it asks for no more"
    eventually(lambda: site.info(f"proc/{job}")["reason"], lambda reason: words in reason)
    assert site.read("wait/why").count("asked for") == 3
    site.uem("kill", job)
    eventually(lambda: site.read("wait/promised/why"), lambda why: "asks for no more" not in why)


def test_neither_a_bad_listing_nor_a_paused_registry_costs_a_running_node(site, work):
    job = site.start("exec cat", on="provider=forgetful")
    node = site.await_info(f"proc/{job}", state="running")["nodes"]
    (work / "forget").touch()
    eventually((work / "recovered").exists)
    node_pid, root_pid = int(site.info(f"nodes/{node}")["pid"]), int(site.info("")["pid"])

    # The pause begins while the node is away, and the registry's time for it is running.
    os.kill(node_pid, signal.SIGSTOP)
    site.await_info(f"nodes/{node}", state="down")
    os.kill(root_pid, signal.SIGSTOP)
    time.sleep(LOST_AFTER_S)
    os.kill(node_pid, signal.SIGCONT)
    os.kill(root_pid, signal.SIGCONT)

    site.write(f"proc/{job}/ctl", "eof\n")
    assert site.wait(job) == 0
    assert "wrote off forgetful" not in site.read("wait/why")
