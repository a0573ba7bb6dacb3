"""First come, first served; but a malleable job may join others that leave their CPUs idle."""

from uemfs.policies.disciplines import History, Machine, Parameter, Values, Waiting

PARAMETERS = {
    "ROOM": Parameter(0.4, 0.1, 1),  # the part of its CPUs that must be measured idle
    "LEVEL": Parameter(2, 1, 8),  # the most CPUs that may be reserved for each that a node has
}


def decide(
    now: float, waiting: Waiting, machine: Machine, history: History, values: Values
) -> None:
    while waiting.leaders:
        first = waiting.leaders[0]
        if not (machine.start(first) or machine.add(first, values["ROOM"], values["LEVEL"])):
            machine.hold(first)
            return
