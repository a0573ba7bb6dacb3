"""A job of four processes on two nodes, one that fails, and one that is cancelled."""

from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState, ResourceSpecV1
from psij.executors.batch.slurm import SlurmExecutorConfig

config = SlurmExecutorConfig(work_directory=Path("work").absolute(), queue_polling_interval=1)
executor = JobExecutor.get_instance("slurm", config=config)


def submit(script, **options):
    job = Job(JobSpec("/bin/sh", ["-c", script], directory=Path.cwd(), name="my job", **options))
    executor.submit(job)
    return job


output = Path("ranks").absolute()
resources = ResourceSpecV1(node_count=2, processes_per_node=2)
wide = submit("echo $SLURM_PROCID", launcher="srun", resources=resources, stdout_path=output)
failing, endless = submit("exit 3"), submit("sleep 600")

assert wide.wait().state == JobState.COMPLETED, wide.status
assert sorted(output.read_text().split()) == ["0", "1", "2", "3"]
assert (failing.wait().state, failing.status.exit_code) == (JobState.FAILED, 3), failing.status
endless.wait(target_states=[JobState.ACTIVE])
assert endless.native_id in executor.list()
endless.cancel()
assert endless.wait().state == JobState.CANCELED, endless.status
