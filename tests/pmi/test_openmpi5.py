"""The example's recipe under conda-forge's Open MPI 5. The first run installs that."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.cluster import TIMEOUT_S, UEM
from harness.namespaces import Network
from harness.needs import need, need_fuse, need_program

EXAMPLES = Path(__file__).parents[2] / "examples"
PREFIX = Path.home() / ".cache/uemfs-openmpi5"
# A batch job of one CPU, to which mpirun must not keep.
SURROUNDING = {"SLURM_JOBID": "5", "SLURM_NODELIST": "localhost", "SLURM_TASKS_PER_NODE": "1"}

pytestmark = pytest.mark.timeout(900)  # for the first run


@pytest.fixture
def installed(needs_package_index):
    if not (PREFIX / "installed").exists():
        create = need_program("micromamba"), "create", "--yes", "--quiet", f"--prefix={PREFIX}"
        shutil.rmtree(PREFIX, ignore_errors=True)  # of a run that was cut short
        done = subprocess.run([*create, "--channel=conda-forge", "openmpi=5"], check=False)
        need(done.returncode == 0, "Open MPI 5, which micromamba could not get from conda-forge")
        (PREFIX / "installed").touch()
    return PREFIX / "bin"


def test_all_reduce_across_two_nodes(installed, tmp_path):
    need_fuse()
    env = os.environ | SURROUNDING | {"MPIRUN": installed / "mpirun", "OMPI_CC": "cc"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env["PATH"] = f"{Path(UEM).parent}:{env['PATH']}"
    program = tmp_path / "allreduce"
    subprocess.run(
        [installed / "mpicc", "-o", program, EXAMPLES / "allreduce.c"], env=env, check=True
    )
    up = UEM, "up", "--node=name=a cpus=2", "--node=name=b cpus=2", "--"
    with Network() as network:  # its daemons refuse to use loopback
        done = network.add_host().run(
            [*up, EXAMPLES / "openmpi.sh", "num=2/cpus=2", program],
            env=env,
            stdout=subprocess.PIPE,
            text=True,
            timeout=TIMEOUT_S,
            check=True,
        )
    ranks, results = zip(
        *(it.split(" on ") for it in sorted(done.stdout.splitlines())), strict=True
    )
    assert list(ranks) == [f"rank {it} of 4" for it in range(4)]
    assert sorted(results) == ["a: sum 10"] * 2 + ["b: sum 10"] * 2
