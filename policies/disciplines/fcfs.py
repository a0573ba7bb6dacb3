"""First come, first served, within each queue priority: no job passes another."""

from uemfs.policies.disciplines import History, Machine, Values, Waiting


def decide(
    now: float, waiting: Waiting, machine: Machine, history: History, values: Values
) -> None:
    while waiting.leaders:
        first = waiting.leaders[0]
        if not machine.start(first):
            machine.hold(first)
            return
