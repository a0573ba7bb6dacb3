"""The Intel iPSC/860 scheduler: drain the machine for a job only if that wastes little."""

from uemfs.policies.disciplines import History, Machine, Parameter, Values, Waiting

PARAMETERS = {
    "A_TIME_PRI": Parameter(1, 0, 5),  # priority gained for each hour waited
    "A_HOLE_SIZE": Parameter(0, 0, 255),  # node-hours that may stand idle for any job
    "B_HOLE_SIZE": Parameter(0, 0, 5),  # and more for each node that it asks for
}
TUNE_PRIORITIES = True


def decide(
    now: float, waiting: Waiting, machine: Machine, history: History, values: Values
) -> None:
    ageing, hole, hole_per_node = values["A_TIME_PRI"], values["A_HOLE_SIZE"], values["B_HOLE_SIZE"]
    # All jobs age alike, so `now` drops out of the order. The sort is stable: ties go by age.
    line = iter(sorted(waiting, key=lambda job: job.submitted * ageing - job.priority * 3600))
    for job in line:
        if machine.start(job):
            continue
        if machine.idle_node_hours(job) <= hole + hole_per_node * job.nodes:
            reserved = machine.hold(job)
            for later in machine.fitting(line):
                if now + later.limit <= reserved:
                    machine.start(later)
            return
