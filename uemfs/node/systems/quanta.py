"""The noise probe, run as a script: the same small work many times, on the CPU given, if any.

It prints the share of its time that went beyond what the quickest round shows the work to need.
"""

import os
import sys
import time

ROUNDS = 200
STEPS = 10_000  # about a quarter of a millisecond
WARM_UP_ROUNDS = 10


def timed_round() -> int:
    began = time.perf_counter_ns()
    for _ in range(STEPS):
        pass
    return time.perf_counter_ns() - began


def lost_share(times: list[int]) -> float:
    return 1 - min(times) * len(times) / sum(times)


if __name__ == "__main__":
    if sys.argv[1:]:
        os.sched_setaffinity(0, [int(sys.argv[1])])
    print(lost_share([timed_round() for _ in range(WARM_UP_ROUNDS + ROUNDS)][WARM_UP_ROUNDS:]))
