"""A graph on a worker that SLURMCluster submits, and cancels when it closes."""

import os

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
with (
    SLURMCluster(
        cores=2,
        processes=1,
        memory="1GB",
        interface="lo",
        nanny=False,
        death_timeout=600,
        log_directory="logs",
        scheduler_options=options,
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    ) as cluster,
    Client(cluster) as client,
):
    cluster.scale(jobs=1)
    squares = [dask.delayed(pow)(n, 2) for n in range(20)]
    assert dask.delayed(sum)(squares).compute() == 2470
    print(f"worked in job {client.submit(os.getenv, 'SLURM_JOB_ID').result()}.")
