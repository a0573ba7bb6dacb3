"""The Python names that every later release must keep. Add to them only on purpose."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import uemfs

MANUAL = (Path(__file__).parent.parent / "docs/reference/python.md").read_text()

MODULES = {
    "uemfs": "Cluster Executor Job Result connect figure progress share",
    "uemfs.policies.placement": "Cluster Node Proposal Request Run Traits",
    "uemfs.policies.disciplines": "Decide History Job Machine Parameter Values Waiting",
    "uemfs.registry.providers.interface": "Allocation BadOption Declined Granted Need Offer"
    " Options Oversized Progress Provider Settings",
    "uemfs.registry.providers.programs": "Failed run",
}
METHODS = {
    "Cluster": "allocate batch close ctl drain events job jobs ls"
    " nodes read resume run shortfall stream submit wait wait_async write",
    "Job": "close ctl detach exec feed info kill migrate release"
    " requeue run_tasks set start stderr stdout stop stream wait",
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_offers_just_the_names_in_the_manual(name):
    module, wanted = import_module(name), MODULES[name].split()
    assert sorted(module.__all__) == wanted
    assert all(hasattr(module, it) for it in wanted)
    (row,) = re.findall(rf"^\| `{name}` \|(.*?)\|", MANUAL, re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", row)) == wanted


@pytest.mark.parametrize("name", METHODS)
def test_a_class_has_just_the_methods_in_the_manual(name):
    wanted = METHODS[name].split()
    assert [it for it in dir(getattr(uemfs, name)) if not it.startswith("_")] == wanted
    section = MANUAL.partition(f"\n## {name}\n")[2].partition("\n## ")[0]
    assert [it for it in wanted if f"`{it}(" not in section] == []
