"""A queue discipline: the shortest job first, with backfilling. To try it, configure

[policy]
discipline = "shortest"
modules = { shortest = "shortest_first.py" }
"""

from uemfs.policies.disciplines import Parameter

PARAMETERS = {"AGEING": Parameter(0.1, 0, 2)}  # seconds taken off a job for each one waited


def decide(now, waiting, machine, history, values):
    def length(job):
        return history.predicted_run(job) - values["AGEING"] * (now - job.submitted)

    for job in sorted(waiting, key=length):
        if not machine.start(job) and not machine.holds:
            machine.hold(job)
