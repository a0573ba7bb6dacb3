"""AMD's GPUs, and the variables of jobs. No GPU is used: the driver's files are stand-ins."""

import pytest

from harness.cluster import Cluster
from uemfs.node import probe
from uemfs.node.gpus import CUDA, GPU_VARIABLES, HIP, LEVEL_ZERO, ROCR, Gpus


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in GPU_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def amd(tmp_path):
    """A processor and five GPUs, of which a container has been given all but the second."""
    (tmp_path / "dev/dri").mkdir(parents=True)
    for number in 0, 2, 3, 4, 10, 11:
        node = tmp_path / f"sys/devices/virtual/kfd/kfd/topology/nodes/{number}"
        node.mkdir(parents=True)
        simds, minor = (440, 128 + number) if number else (0, 0)
        facts = f"simd_count {simds}\ndrm_render_minor {minor}\nunique_id {number << 60 | 7}\n"
        (node / "properties").write_text(facts)
        if number not in (0, 3):
            (tmp_path / f"dev/dri/renderD{minor}").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "offered"),
    [
        ({}, "0 1 2 3"),
        ({ROCR: "3,1"}, "3 1"),
        ({ROCR: ""}, ""),
        ({ROCR: "0,4,1"}, "0"),
        ({ROCR: "GPU-A000,2"}, "GPU-A000"),
        ({ROCR: "2,3", CUDA: "2,3"}, "2 3"),
        ({ROCR: "2,3", HIP: "1", CUDA: "0"}, "3"),
        ({ROCR: "2,3", HIP: "", CUDA: "0"}, "2"),
        ({HIP: "1,2"}, "1 2"),
        ({CUDA: "-1"}, ""),
    ],
)
def test_it_offers_the_amd_gpus_that_it_was_given(amd, monkeypatch, variables, offered):
    for name, value in (variables | {"PATH": ""}).items():
        monkeypatch.setenv(name, value)
    machine = probe.probe(amd)
    assert (machine.gpu_vendor, list(machine.gpus)) == ("amd", offered.split())


def test_gpus_that_are_not_detected_keep_the_ids_that_the_daemon_was_given(monkeypatch):
    assert Gpus("unknown", ()).at_least(2).ids == ("0", "1")
    assert Gpus("nvidia", ("1",)).at_least(2).ids == ("1", "2")
    monkeypatch.setenv(LEVEL_ZERO, "4,6")
    assert Gpus("unknown", ()).at_least(2).ids == ("4", "6")


def test_nvidias_gpus_and_no_gpus_need_only_cudas_variable():
    assert Gpus("nvidia", ("GPU-a", "GPU-b")).variables([1]) == {CUDA: "GPU-b"}
    assert Gpus("unknown", ()).variables([]) == {CUDA: ""}


def test_jobs_get_their_own_gpus_whatever_their_caller_had(amd):
    stale = dict.fromkeys(GPU_VARIABLES, "7")
    with Cluster(f"name=amd cpus=2 sysroot={amd}", "name=other cpus=2 gpus=2", mount=False) as site:

        def seen(terms):
            lines = site.uem("run", f"--on={terms}", "env", env=stale).stdout.splitlines()
            return {
                key: value for key, _, value in (it.partition("=") for it in lines) if key in stale
            }

        for node in "amd", "other":
            site.start(on=f"name={node}/gpus=1")
        assert seen("name=amd/gpus=2") == {ROCR: "1,2", HIP: "0,1", CUDA: "0,1"}
        assert seen("name=amd") == seen("name=other") == {ROCR: "", HIP: "", CUDA: ""}
        assert seen("name=other/gpus=1") == {ROCR: "1", HIP: "0", CUDA: "1", LEVEL_ZERO: "1"}
