"""Options, variables, states and reasons. Slurm's programs are stand-ins that print listings."""

import math
import os
import time
from pathlib import Path

import pytest

from uemfs.model.query import parse
from uemfs.registry.providers import programs, slurm
from uemfs.registry.providers.interface import Allocation, Need
from uemfs.registry.providers.loading import load
from uemfs.registry.providers.options import BadOption
from uemfs.registry.providers.slurm_programs import environment

SINFO = "".join(f"batch*|infinite|c{it}|64|257000|gpu:4|ib\n" for it in (1, 2, 3))


class StandIn:
    def __init__(self):
        self.calls, self.printed = [], {"sinfo": SINFO, "squeue": "", "sbatch": "7", "scancel": ""}

    def __call__(self, argv, data, **_):
        self.calls.append(argv)
        if isinstance(printed := self.printed[argv[0]], OSError):
            raise printed
        return printed


@pytest.fixture
def site(monkeypatch):
    for name in [it for it in os.environ if it.startswith(("SLURM", "SBATCH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(programs, "run", site := StandIn())
    return site


def set_variables(monkeypatch, words):
    for word in words.split():
        monkeypatch.setenv(*word.split("=", 1))


def surveyed(**table):
    provider = load("slurm", table, Path("/"))
    provider.survey()
    return provider


def allocation(provider, terms="cpus=1", jobs=1, taken=()):
    query = parse(tuple(terms.split("/")))
    offer = provider.offer(Need(query, query.time_s or math.inf, 1, jobs, set(taken)))
    return Allocation("slurm-1", "label", ("slurm-1",), offer, "7")


def progress(site, provider, allocation, *rows):
    site.printed["squeue"] = "".join(f"label|7|{row}|(null)\n" for row in rows)
    return provider.follow([allocation])["slurm-1"]


@pytest.mark.parametrize(
    ("variables", "options", "terms", "asked"),
    [
        ("", "--mem-per-cpu 2G", "mem=1G", "--cpus-per-task=9 --mem-per-cpu=2048M"),
        ("", "--mem-per-c=10", "mem=1G/cpus=32", "--cpus-per-task=64 --mem-per-cpu=34M"),
        ("SBATCH_MEM_PER_CPU=1g", "", "cpus=1", "--cpus-per-task=9 --mem-per-cpu=1024M"),
        ("SBATCH_CONSTRAINT=new", "", "ib", "--cpus-per-task=9 --constraint=new&ib"),
        ("SBATCH_CONSTRAINT=new", "-HCold", "cpus=1", "--cpus-per-task=9 --constraint=old"),
        ("SBATCH_GRES=tmp:1", "", "gpus=2", "--cpus-per-task=2 --gres=tmp:1,gpu:4"),
        ("", "--gres=gpumem:9G", "gpus=4", "--cpus-per-task=1 --gres=gpumem:9G,gpu:4"),
        ("", "--gres=gpu:a100", "gpus=1", "--cpus-per-task=1 --gres=gpu:a100"),
        ("", "-G 2", "gpus=1", "--cpus-per-task=2 --gres=gpu:2"),
        ("SBATCH_GPUS_PER_NODE=v:3", "", "gpus=1", "--cpus-per-task=3 --gres=gpu:v:3"),
        ("SBATCH_EXCLUSIVE=exclusive", "", "cpus=1", "--exclusive"),
        ("", "--requeue --time-min=5", "cpus=1", "--cpus-per-task=9"),
        ("", "--exclusive=user", "cpus=1", "--cpus-per-task=9"),
        ("", "-w c[1-2,4-2000]", "cpus=1", "--cpus-per-task=9 --exclude=c3"),
        ("", "-w c[1-2]", "cpus=1", "--cpus-per-task=9 --exclude=c3"),
    ],
)
def test_the_users_options_are_joined_with_ours(
    site, monkeypatch, variables, options, terms, asked
):
    set_variables(monkeypatch, variables)
    assert " ".join(allocation(surveyed(options=options), terms, 9).offer.options) == asked


@pytest.mark.parametrize(
    "options",
    [
        *("--mem-per-gpu=1G", "--cpus-per-gpu 2", "--tasks-per-node=2", "-vN2"),
        *("--job=x", "--arr=1-2", "--signal=B:USR1", "-O", "-Q", "--hold : --hold"),
        *("--mem-per-cpu=much", "--tres-per-task=cpu=2"),
    ],
)
def test_options_that_clash_are_refused(site, options):
    with pytest.raises(BadOption):
        surveyed(options=options)


def test_a_list_of_hosts_may_be_a_file(site, tmp_path):
    (hosts := tmp_path / "hosts").write_text("c1\r\nc2  # but not c3\r\n")
    assert "--exclude=c3" in allocation(surveyed(options=f"-w {hosts}")).offer.options
    with pytest.raises(BadOption, match="No such file"):
        surveyed(options=f"-w {hosts}.txt")


def test_variables_that_would_break_a_daemon_do_not_reach_slurm(site, monkeypatch):
    kept = "SLURM_CONF=x SLURM_HINT=x SBATCH_ACCOUNT=x SBATCH_GRES_FLAGS=x SBATCH_WAIT_ALL_NODES=x"
    dropped = "SLURM_NTASKS=x SRUN_INPUT=x SBATCH_WAIT=x SBATCH_SIGNAL=x ROCR_VISIBLE_DEVICES=x"
    set_variables(monkeypatch, f"{kept} {dropped}")
    assert {f"{key}=x" for key, it in environment().items() if it == "x"} == set(kept.split())


@pytest.mark.parametrize("variable", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_a_job_is_followed_to_its_cluster_even_by_a_later_registry(site, monkeypatch, variable):
    monkeypatch.setenv(variable, "far")
    site.printed |= {"sinfo": f"CLUSTER: far\n{SINFO}", "sbatch": "7;far\n"}
    provider = surveyed()
    provider.start(asked := allocation(provider), b"")
    monkeypatch.delenv(variable)
    later = load("slurm", {}, Path("/"))
    assert progress(site, later, asked, "PENDING|Priority").stage == "waiting"
    later.stop(asked)
    assert {it[0] for it in site.calls} == set(site.printed)
    assert all("--clusters=far" in it for it in site.calls)


@pytest.mark.parametrize(
    ("rows", "stage"),
    [
        ("REVOKED|None", "running"),
        ("REVOKED|None RUNNING|None", "running"),
        ("FAILED|None REVOKED|None", "ended"),
        ("PENDING|Priority PENDING|BadConstraints", "waiting"),
        ("EXPEDITING|None", "waiting"),
        ("PENDING|PartitionConfig", "waiting"),
        ("PENDING|QOSMaxJobsPerUserLimit", "waiting"),
        ("PENDING|QOSGrpCpuLimit", "waiting"),
        ("PENDING|QOSMaxCpuPerJobLimit", "ended"),
        ("PENDING|AssocMaxWallDurationPerJobLimit", "oversized"),
        ("SUSPENDED|None", "running"),
        ("STAGE_OUT|None", "ended"),
        ("", "missing"),
    ],
)
def test_states_and_reasons_of_the_smallest_request(site, rows, stage):
    provider = surveyed()
    assert progress(site, provider, allocation(provider), *rows.split()).stage == stage


@pytest.mark.parametrize("reason", ["QOSMaxCpuPerJobLimit", "AssocGrpCpuLimit", "PartitionConfig"])
def test_allocations_close_in_on_a_limit_that_keeps_them_pending(site, monkeypatch, reason):
    monkeypatch.setattr(slurm, "SCHEDULING_S", -1)
    provider, sizes = surveyed(), []
    for _ in range(8):
        asked = allocation(provider, jobs=1000)
        sizes.append(asked.offer.amounts["cpus"])
        progress(site, provider, asked, f"PENDING|{reason}" if sizes[-1] > 20 else "RUNNING|None")
    assert sizes == [64, 32, 16, 24, 20, 22, 21, 20]


def test_a_host_that_did_not_suit_is_left_out(site):
    assert "--exclude=c2" in allocation(surveyed(), taken={"c2"}).offer.options


@pytest.mark.parametrize(
    ("variables", "printed", "sizes", "left_s"),
    [
        ("", {"squeue": "8|1:00\n7|10:00\n9|2:00\n"}, {"gpus": 0}, 600),
        ("SLURM_GPUS_ON_NODE=2 SLURM_MEM_PER_GPU=3", {}, {"gpus": 2, "mem": 6 << 20}, 300),
        ("SLURM_JOB_GPUS=1,3", {"squeue": OSError()}, {"gpus": 2}, 300),
        ("SLURM_CPUS_PER_TASK=2", {"sinfo": "b|infinite|c1|4|9|(null)|ib"}, {"cpus": 2}, 300),
    ],
)
def test_what_a_node_was_granted(site, monkeypatch, variables, printed, sizes, left_s):
    end = f"SLURM_JOB_END_TIME={time.time() + 300:.0f}"
    set_variables(monkeypatch, f"SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=4 {end} {variables}")
    site.printed |= printed
    granted = slurm.Slurm.granted()
    assert granted.sizes == {"cpus": 4} | sizes
    assert granted.time_s == pytest.approx(left_s - 30, abs=10)
