"""A real Slurm, used by a user without root."""

import json
import time

import pytest

from harness.cluster import UEM
from harness.slurm import PrivateSlurm
from harness.unprivileged import USER
from harness.unprivileged_cluster import UnprivilegedCluster, assert_keys_are_private
from harness.waiting import eventually

BEGIN = "echo begun; exec sleep 600"


@pytest.fixture(scope="module")
def slurm(needs_slurm):
    with PrivateSlurm(3, 4, features={"n2": "mos,ib", "n3": "mos"}) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def shared(slurm):
    with UnprivilegedCluster(
        slurm.as_user(), "--slurm", "time=30m", "idle=0.5s", "backoff=0.5s"
    ) as site:
        site.up()
        yield site


@pytest.fixture
def site(shared, slurm):
    """Each test begins with no node, and must get back there once its jobs are killed."""
    yield shared
    slurm.run("scontrol", "update", "PartitionName=main", "State=UP")
    shared.write("proc/query/ctl", "kill\n")
    eventually(lambda: shared.ls("nodes") + queue(slurm) + shared.leftovers(), lambda it: not it)


def queue(slurm, columns="%i"):
    return slurm.run("squeue", "-h", "-o", columns).splitlines()


def await_output(site, job, text):
    site.await_info(f"proc/{job}", state="running")
    eventually(lambda: site.uem("logs", job, status=None).stdout, lambda seen: seen == text)


def await_reason(site, job, words):
    return eventually(lambda: site.info(f"proc/{job}")["reason"], lambda it: words in it)


# These two need no batch job to start, and a new Slurm starts none for 3 s.
def test_a_job_that_loses_its_name_to_a_valueless_option_is_cancelled(slurm):
    with UnprivilegedCluster(slurm.as_user(), "--slurm", "keep=1", "--hold", "-A") as site:
        assert "a value is missing" in site.up(status=1).stderr
    assert queue(slurm) == []


def test_inside_an_allocation_all_its_nodes_serve_with_the_cpus_granted(slurm):
    with UnprivilegedCluster(slurm.as_user()) as site:
        script = f"echo $SLURM_JOB_CPUS_PER_NODE; {UEM} nodes --json; {UEM} run --on=num=2 id -un"
        salloc = "salloc", "-Q", "--nodelist=n[1-2]", "--ntasks=5"
        printed = site.run(*salloc, UEM, "up", "--no-mount", "--", "sh", "-ec", script).stdout
        granted, *listing, first, second = printed.splitlines()
        assert granted == "4,1"
        nodes = json.loads("".join(listing))
        assert [(it["name"], int(it["cpus"])) for it in nodes] == [("n1", 4), ("n2", 1)]
        assert first == second == USER
        assert site.leftovers() == []


def test_two_mos_nodes_come_for_a_job_and_go_after_it(site, slurm):
    assert site.ls("nodes") == queue(slurm) == []
    gate = site.scratch / "gate"
    job = site.submit("os=mos/num=2", f"id -un; until [ -e {gate} ]; do sleep 0.05; done")
    await_output(site, job, f"{USER}\n" * 2)
    assert queue(slurm, "%u %f %N %l") == [f"{USER} mos n[2-3] 30:00"]
    nodes = [site.info(f"nodes/{name}") for name in site.ls("nodes")]
    assert [(it["host"], it["os"], it["cpus"]) for it in nodes] == [
        ("n2", "mos", "1"),
        ("n3", "mos", "1"),
    ]
    assert all(0 < int(it["ends"]) - time.time() <= 1771 for it in nodes)
    assert_keys_are_private(site)

    gate.touch()
    assert site.wait(job) == 0
    eventually(lambda: site.ls("nodes") + queue(slurm), lambda left: not left)
    assert site.uem("logs", job).stdout == f"{USER}\n" * 2
    eventually(lambda: site.read("wait/why"), lambda why: "gave back slurm-" in why)


def test_terms_become_options_and_a_node_takes_no_job_that_would_outlast_it(site, slurm):
    job = site.submit("os!=mos/cpus=3/mem=200M/time=20m", BEGIN)
    await_output(site, job, "begun\n")
    assert queue(slurm, "%N %C %m %x") == ["n1 3 328M n[2-3]"]
    [node] = site.ls("nodes")
    keeper = site.submit(f"name={node}", BEGIN)  # by name, or Slurm is asked for another
    await_reason(site, keeper, "slurm: no node")
    site.uem("kill", job)
    site.await_info(f"proc/{keeper}", state="running")

    long = site.submit("time=1h", "true")
    reason = await_reason(site, long, "time=1h is short")
    assert "slurm: the job may run for 1h, and an allocation lasts 30m" in reason
    assert reason.endswith(site.uem("cat", "wait/time=1h/why").stdout.rpartition("; ")[2].strip())
    assert site.uem("run", "--now", "--on=time=1h", "true", status=None).returncode
    assert site.uem("run", "--on=time=20m", "printenv", "UEM_NODE").stdout == f"{node}\n"
    assert site.info(f"proc/{long}")["state"] == "queued"
    assert len(queue(slurm)) == 1


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ("os=plan9", "no node of Slurm's has a feature or size for os=plan9"),
        ("cpus=5", "no node of Slurm's has a feature or size for cpus=5"),
        ("ib/num=2", "Slurm has only 1 node that would suit"),
        ("num=17", "17 nodes are lacking, and its limit is 16"),
        ("mos/ib", "it would ask for 1 node with mos ib cpus=1 time=30m"),
    ],
)
def test_why_tells_what_slurm_would_be_asked(site, terms, words):
    assert site.uem("cat", f"wait/{terms}/why").stdout.endswith(f"{words}\n")


def test_scancel_loses_a_job_with_its_cause_and_retry_gets_another_node(site, slurm):
    mark = site.scratch / "mark"
    once = site.submit("cpus=all", BEGIN)
    again = site.submit("cpus=all", f"[ -e {mark} ] && exit; : > {mark}; {BEGIN}", "--retry=1")
    for job in once, again:
        await_output(site, job, "begun\n")
    number = site.info(f"nodes/{site.info(f'proc/{once}')['nodes']}")["slurm_job"]
    slurm.run("scancel", *queue(slurm))
    info = site.await_info(f"proc/{once}", state="lost", exit=255)
    assert f"Slurm job {number} was cancelled" in info["reason"]
    assert site.wait(again) == 0
    assert site.info(f"proc/{again}")["attempt"] == "2"
    assert site.uem("logs", once).stdout == "begun\n"


def test_a_refused_sbatch_is_explained_and_tried_again_later(site, slurm):
    slurm.run("scontrol", "update", "PartitionName=main", "State=DRAIN")
    job = site.submit("ib", "true")
    assert "sbatch failed: " in await_reason(site, job, "partition not available")
    eventually(lambda: site.read("wait/why"), lambda why: "rests 1s: sbatch failed" in why)
    assert site.info(f"proc/{job}")["state"] == "queued"
    slurm.run("scontrol", "update", "PartitionName=main", "State=UP")
    assert site.wait(job) == 0


def test_an_allocation_that_slurm_forgets_is_written_off_and_replaced(site, slurm):
    slurm.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    job = site.submit("mos", "true")
    await_reason(site, job, "is pending (PartitionDown)")
    [number] = queue(slurm)
    slurm.forget_jobs()
    assert site.wait(job) == 0
    assert f"Slurm has forgotten its job {number}\n" in site.read("wait/why")


def test_a_restarted_registry_finds_its_allocation_and_down_leaves_nothing(site, slurm):
    job = site.submit("", BEGIN)
    await_output(site, job, "begun\n")
    running = queue(slurm)
    site.kill_root()
    site.start_root()
    await_output(site, job, "begun\n")
    assert " again\n" in site.read("wait/why")
    assert (queue(slurm), site.info(f"proc/{job}")["state"]) == (running, "running")

    slurm.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    pending = site.submit("ib", "true")
    await_reason(site, pending, "is pending")
    site.uem("kill", pending)
    site.kill_root()
    site.down()
    assert queue(slurm) == site.leftovers() == []

    site.up()
    assert site.info(f"proc/{job}")["state"] == "killed"
    assert site.uem("logs", job).stdout == "begun\n"
