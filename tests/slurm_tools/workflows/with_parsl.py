"""A graph of Python and bash apps on a block of two nodes, whose workers srun starts."""

from pathlib import Path

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def meet(directory):
    import os
    import time

    (directory / f"node.{os.environ['UEM_NODE']}").touch()
    while len(list(directory.glob("node.*"))) < 2:
        time.sleep(0.1)
    return os.environ["SLURM_PROCID"]


@parsl.bash_app
def record(*ranks, stdout):
    return f"echo {' '.join(sorted(ranks))}"


provider = SlurmProvider(nodes_per_block=2, max_blocks=1, launcher=SrunLauncher())
executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
    record(meet(Path.cwd()), meet(Path.cwd()), stdout=str(Path("ranks").absolute())).result()
    assert [it.state for it in provider.status(list(provider.resources))] == [JobState.RUNNING]
assert Path("ranks").read_text() == "0 1\n"
