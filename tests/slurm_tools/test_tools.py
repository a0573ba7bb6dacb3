"""Tools that call Slurm's commands run a workflow on ours. `more_tools.py` has the other three."""

import sys
from pathlib import Path

import pytest

from harness.waiting import eventually

WORKFLOWS = Path(__file__).parent / "workflows"

pytestmark = pytest.mark.timeout(300)


def test_submitit_runs_an_array_and_requeues_from_a_checkpoint(run_tool):
    run_tool(sys.executable, WORKFLOWS / "with_submitit.py")


def test_dask_jobqueue_starts_a_worker_and_ends_it(run_tool, cluster):
    said = run_tool(sys.executable, WORKFLOWS / "with_dask.py")
    with cluster.connect() as api:
        (job,) = api.jobs("name=dask-worker")
        assert f"worked in job {job['id'].rpartition('.')[2]}." in said
        assert (job["cpus"], job["mem"], job["time"]) == ("2", str(954 << 20), "1800")
        eventually(lambda: api.job(job["id"]).info()["exit"])
