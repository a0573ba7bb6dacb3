"""Confinement as a user of a cluster sees it. The GPUs are a stand-in nvidia-smi's."""

import os

import pytest

from harness.cluster import Cluster
from harness.needs import need

SHOW_GPUS = 'sh echo "[${CUDA_VISIBLE_DEVICES-unset}]"; read line'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    stand_in = tmp_path_factory.mktemp("bin") / "nvidia-smi"
    stand_in.write_text("#!/bin/sh\nfor n in 0 1 2 3; do echo $n, GPU-$n; done\n")
    stand_in.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(stand_in.parent), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
        with Cluster("name=a cpus=4", mount=False) as site:
            yield site


def test_each_job_sees_only_its_own_gpus(site):
    assert site.info("nodes/a")["gpus"] == "2"
    jobs = [site.start(SHOW_GPUS, on=terms) for terms in ("gpus=1", "gpus=1", "cpus=1")]
    site.await_info("nodes/a", gpus_free=0)
    for job in jobs:
        site.write(f"proc/{job}/stdin", "\n")
    assert [site.read(f"proc/{job}/stdout") for job in jobs] == ["[2]\n", "[3]\n", "[]\n"]


def test_a_job_is_held_to_the_memory_of_the_allocation_in_which_it_runs(site):
    need("mem" not in site.info("nodes/a").get("unenforced", ""), "a memory cgroup")
    outer = site.start(on="mem=32M")
    job = site.start("sh dd if=/dev/zero of=/dev/null count=1 bs=64M | cat", on=f"in={outer}")
    assert site.wait(job) == 137
    assert site.info(f"proc/{job}")["reason"].endswith(f"bytes of {outer}, in which it ran")
    site.write(f"proc/{outer}/ctl", "kill\n")


def test_a_job_out_of_memory_says_so(site):
    need("mem" not in site.info("nodes/a").get("unenforced", ""), "a memory cgroup")
    job = site.start("exec dd if=/dev/zero of=/dev/null count=1 bs=64M", on="mem=32M")
    assert site.wait(job) == 137
    info = site.info(f"proc/{job}")
    assert info["state"] == "failed" and info["reason"].startswith("out of memory")
    assert 16 << 20 < int(info["max_rss"]) < 48 << 20 and float(info["cpu_seconds"]) > 0
