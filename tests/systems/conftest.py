import pytest

from harness.cluster import Cluster
from tests.systems.machines import Machines


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    return Machines(tmp_path_factory.mktemp("machines"))


@pytest.fixture(scope="module")
def _mixed(machines):
    roots = {
        "m1": machines.mos("m1", "2-7,10-15"),
        "m2": machines.mos("m2", "24-31"),
        "k": machines.mckernel("k", "0-3"),
        "l1": machines.linux("l1"),
    }
    nodes = [f"name={name} sysroot={root} cpus=4" for name, root in roots.items()]
    settings = {
        "systems.mos.parameters.lwkcpus.allow": [8, 16, 20],
        "systems.wrapped.launcher": '["env", "WRAPPED=%{count} of %{procs}"]',
        "policy.apps.solver": "{ parallelism = 12, syscall_rate = 5, sensitive = true }",
        "policy.apps.server": "{ parallelism = 1, syscall_rate = 50000, kernel_share = 0.5 }",
        "noise_interval": "0s",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", machines.path)
        others = "name=l2 os_profile=wrapped cpus=4", "name=t os=mos lwkcpus=12 cpus=4"
        with Cluster(*nodes, *others, settings=settings, mount=False) as cluster:
            yield cluster


@pytest.fixture
def mixed(_mixed, machines):
    """mOS on m1 (12 CPUs) and m2 (8), McKernel on k, Linux on l1, l2 and t, which is tagged mos."""
    for name in ("m1", "m2", "k"):
        machines.calls(name)
    yield _mixed
    _mixed.clear()
