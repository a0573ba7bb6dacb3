"""A real Slurm that gives less than sinfo shows. Its GPUs are stand-ins: other device files."""

import json
import math
import re
from pathlib import Path

import pytest

from harness.cluster import UEM
from harness.slurm import PrivateSlurm
from harness.unprivileged_cluster import UnprivilegedCluster
from harness.waiting import eventually
from uemfs.model.query import parse
from uemfs.registry.providers.interface import Allocation, Need, Oversized
from uemfs.registry.providers.loading import load

# Of 8 CPUs and 4000M, a job can have 6 and 3000M.
HARDWARE = {"CoresPerSocket": 4, "ThreadsPerCore": 2, "CoreSpecCount": 1}
HARDWARE |= {"RealMemory": 4000, "MemSpecLimit": 1000}
SETTINGS = {
    "SelectTypeParameters": "CR_Core_Memory",
    "DefMemPerCPU": "100",
    "SchedulerType": "sched/backfill",  # which alone starts heterogeneous jobs
    "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,bf_interval=1",
}
PARTITIONS = {
    "few": "MaxCPUsPerNode=4",
    "lean": "MaxMemPerNode=1500",
    "even": "MaxMemPerCPU=200",
}


@pytest.fixture(scope="module")
def slurm(needs_slurm):
    gpus = "/dev/null", "/dev/zero", "/dev/full"
    with PrivateSlurm(
        2, 8, settings=SETTINGS, hardware=HARDWARE, partitions=PARTITIONS, gpus=gpus
    ) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def shared(slurm):
    with UnprivilegedCluster(
        slurm.as_user(), "--slurm", "-plean", "nodes=1", "idle=0s", "backoff=0.2s"
    ) as site:
        site.up()
        yield site


@pytest.fixture
def site(shared, slurm):
    yield shared
    shared.write("proc/query/ctl", "kill\n")
    eventually(lambda: slurm.run("squeue", "-h"), lambda queue: not queue)


@pytest.mark.parametrize(
    ("options", "terms", "granted"),
    [
        ("", "cpus=1", "--cpus-per-task=6"),
        ("", "mem=900M", "--cpus-per-task=3 --mem=2828M"),
        ("", "mem=2950M", "--cpus-per-task=1 --mem=3000M"),
        ("--hint=nomultithread", "cpus=1", "--cpus-per-task=3"),
        ("--mem-per-cpu=700", "mem=100M", "--cpus-per-task=4 --mem-per-cpu=700M"),
        ("--mem-per-cpu=100", "cpus=all/mem=1072M", "--cpus-per-task=6 --mem-per-cpu=200M"),
        ("--exclusive -s", "mem=900M", "--exclusive --mem=2828M"),
        ("-pfew", "cpus=all", "--cpus-per-task=4"),
        ("-peven", "mem=450M", "--cpus-per-task=1 --mem=578M"),  # by halving; more once it runs
    ],
)
def test_it_learns_how_many_of_a_backlog_one_node_can_have(slurm, options, terms, granted):
    provider = load("slurm", {"options": options, "uem": "true"}, Path("/"))
    backlog, refused = Need(parse(tuple(terms.split("/"))), math.inf, 1, 100, set()), []
    with slurm.inside():
        provider.survey()
        while (offer := provider.offer(backlog)) not in refused:
            try:
                provider.start(Allocation("slurm-1", "label", ("slurm-1",), offer), b"")
                break
            except Oversized:
                refused.append(offer)
    slurm.run("scancel", "--name=label")
    assert " ".join(offer.options) == granted and 1 <= len(refused) <= 3


def test_a_backlog_that_slurm_accepts_but_would_never_start_is_cut(site, slurm):
    slurm.run("scontrol", "update", "PartitionName=lean", "State=DRAIN")
    jobs = [site.submit("mem=600M", "sleep 600") for _ in range(4)]
    eventually(lambda: site.read("wait/why"), lambda why: "since 4 jobs" in why)
    slurm.run("scontrol", "update", "PartitionName=lean", "State=UP")
    site.await_info(f"proc/{jobs[1]}", state="running")
    assert slurm.run("squeue", "-h", "--states=running", "-o", "%m") == "1328M\n"
    assert re.search("gave back .*never start.*MaxMemPerLimit", site.read("wait/why"))


def test_a_job_that_slurm_would_never_start_says_so_and_holds_up_no_other(site):
    job = site.submit("mem=2G", "true")
    words = "would never start.*MaxMemPerLimit.*tries again"
    eventually(lambda: site.info(f"proc/{job}")["reason"], lambda it: re.search(words, it))
    site.uem("run", "--on=mem=1G", "true")


def test_a_node_offers_the_gpus_that_slurm_granted_though_none_is_detected(site, slurm):
    others = "--gres=gpu:1", "--nodes=2", "--output=/dev/null", "--wrap=sleep 600"
    number = slurm.run("sbatch", "--parsable", *others).strip()
    eventually(lambda: slurm.run("squeue", "-h", "--states=running"))
    show = "printenv", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
    assert site.uem("run", "--on=gpus=2", *show).stdout.split() == [
        "1,2",
        "1,2",
        "0,1",
    ]
    slurm.run("scancel", number)


def nodes_inside(site, *options):
    """Of a cluster that a batch script brings up; in an array, its last task."""
    listing = site.scratch / "listing"
    script = f"{UEM} up --no-mount -- {UEM} nodes --json > {listing}"
    script = (
        f'[ "$SLURM_ARRAY_TASK_ID" = 0 ] && until [ -s {listing} ]; do sleep 0.1; done || {script}'
    )
    output = f"--output={site.scratch}/log"
    site.run("sbatch", output, "--time=10", *options, f"--wrap={script}")
    return json.loads(eventually(lambda: listing.exists() and listing.read_text()))


def test_the_last_task_of_an_array_knows_its_end_and_has_no_gpu_that_it_was_not_given(slurm):
    with UnprivilegedCluster(slurm.as_user()) as site:
        [node] = nodes_inside(site, "--array=0-1")
        assert "ends" in node and int(node["gpus"]) == 0
        eventually(lambda: slurm.run("squeue", "-h"), lambda queue: not queue)


def test_each_component_of_a_heterogeneous_job_serves_with_its_own_gpus(slurm):
    with UnprivilegedCluster(slurm.as_user()) as site:
        nodes = nodes_inside(site, "-wn1", "--exclusive", ":", "-wn2", "--gpus=1", "--time=10")
        found = [(it["name"], int(it["cpus"]), int(it["gpus"]), "ends" in it) for it in nodes]
        assert found == [("n1", 6, 3, True), ("n2", 2, 1, True)]
        eventually(lambda: slurm.run("squeue", "-h"), lambda queue: not queue)
