"""What a daemon offers. No GPU is used: nvidia-smi is a stand-in that prints a fixed list."""

import os
import subprocess
import sys

import pytest

from harness.needs import need, need_program, need_root
from uemfs.node import probe
from uemfs.node.running.hierarchy import own_place

UUIDS = [f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "abcd"]
LISTING = "".join(f"echo '{index}, {uuid}'\n" for index, uuid in enumerate(UUIDS))


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def probed(field, *wrapper):
    code = f"from uemfs.node.probe import probe; print(probe().{field})"
    return subprocess.check_output([*wrapper, sys.executable, "-c", code], text=True).strip()


def test_it_describes_this_machine():
    machine = probe.probe()
    assert (machine.tags["os"], machine.tags["kernel"]) == ("linux", os.uname().release)
    assert ("x86" in machine.tags) == (machine.tags["arch"] == "x86_64")
    assert sorted(machine.cpus) == sorted(os.sched_getaffinity(0))
    assert 0 < machine.mem <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def test_under_taskset_it_offers_only_those_cpus():
    cpu = max(os.sched_getaffinity(0))
    assert probed("cpus", need_program("taskset"), "-c", str(cpu)) == f"({cpu},)"


def test_under_a_memory_limit_it_offers_only_that_much():
    need_root()
    place = own_place("memory")
    need(place and not place.unified, "a v1 memory cgroup")
    limited = place.directory / f"probe-test-{os.getpid()}"
    (limited / "inner").mkdir(parents=True)
    try:
        (limited / "memory.limit_in_bytes").write_text(str(200 << 20))
        enter = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', limited / "inner/cgroup.procs"]
        assert probed("mem", *enter) == str(200 << 20)
    finally:
        (limited / "inner").rmdir()
        limited.rmdir()


@pytest.mark.parametrize(
    ("visible", "offered"),
    [
        (None, UUIDS),
        ("2,3", ["2", "3"]),
        ("3, 0", ["3", "0"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,9,1", ["0"]),
        (f"1,{UUIDS[1]}", ["1"]),
        ("GPU-cc", ["GPU-cc"]),
        ("MIG-1234", ["MIG-1234"]),
    ],
)
def test_it_offers_only_the_gpus_it_was_given(stand_in, monkeypatch, visible, offered):
    stand_in(LISTING)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list(probe.probe().gpus) == offered


def test_without_nvidia_smi_there_are_no_gpus(stand_in, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert probe.probe().gpus == ()


@pytest.mark.parametrize("script", ["echo 'driver not loaded'; exit 9", "exec /bin/sleep 1000"])
def test_a_broken_nvidia_smi_costs_only_the_gpus(stand_in, monkeypatch, caplog, script):
    monkeypatch.setattr(probe, "GPU_QUERY_TIMEOUT_S", 0.2)
    stand_in(script)
    assert probe.probe().gpus == ()
    assert "offering no GPUs" in caplog.text
