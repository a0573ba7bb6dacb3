"""EASY backfilling: a job may pass those ahead of it, if that cannot delay the first."""

from uemfs.policies.disciplines import History, Machine, Values, Waiting, fcfs


def decide(
    now: float, waiting: Waiting, machine: Machine, history: History, values: Values
) -> None:
    fcfs.decide(now, waiting, machine, history, values)
    while passing := machine.first_fitting(waiting.leaders):
        machine.start(passing)
