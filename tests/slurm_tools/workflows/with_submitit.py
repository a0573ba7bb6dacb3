"""An array with a failing element, and a job that checkpoints and requeues itself.

With the argument `timeout` its time limit causes the checkpoint, and otherwise `scancel`.
"""

import subprocess
import sys
import time
from pathlib import Path

import submitit


def divide(n):
    return 6 // n, submitit.JobEnvironment().array_task_id


class Training(submitit.helpers.Checkpointable):
    runs = 0

    def __call__(self):
        self.runs += 1
        print("run", self.runs, flush=True)
        while self.runs == 1:
            Path("training").touch()
            time.sleep(0.1)
        return self.runs, submitit.JobEnvironment().job_id


def final_state(job):
    while (state := job.get_info(mode="force").get("State")) in ("PENDING", "RUNNING"):
        time.sleep(0.2)
    return state


by_timeout = sys.argv[1:] == ["timeout"]
executor = submitit.AutoExecutor("logs")
assert executor.cluster == "slurm"
executor.update_parameters(timeout_min=1 if by_timeout else 30, mem_gb=0.5, cpus_per_task=1)
training = executor.submit(Training())
array = executor.map_array(divide, [2, 3, 0])
assert all(job.get_info(mode="force") for job in (training, *array))

while not Path("training").exists():
    assert not training.done(), training.stderr()
    time.sleep(0.1)
if not by_timeout:
    subprocess.run(["scancel", training.job_id, "--signal", "USR2"], check=True)

assert [job.result() for job in array[:2]] == [(3, "0"), (2, "1")]
assert "ZeroDivisionError" in str(array[2].exception())
assert training.result() == (2, training.job_id)
assert "run 1" in training.stdout() and "run 2" in training.stdout()
states = [final_state(job) for job in (training, *array)]
assert states == ["COMPLETED", "COMPLETED", "COMPLETED", "FAILED"], states
