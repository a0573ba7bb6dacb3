"""Timing things, and printing each figure beside its peer and its target.

report = Report("One job")
report.row("uem run", 0.03, "s", peer=("srun", 0.04), at_most=3)   # a bound on the ratio
report.row("idle memory", 41, "MB", at_most=60)                    # with no peer, on the figure
sys.exit(report.status)
"""

import argparse
import json
import os
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

MISSED = 3  # an exit status, which an exception's 1 must not be taken for
ROWS_VARIABLE = "BENCHMARK_ROWS"  # names a file that gets each row as a line of JSON

_ROW = "{:<46} {:>12}  {:<32} {:>7}  {:<12} {}"

Case = TypeVar("Case")


class Report:
    def __init__(self, title: str) -> None:
        self.status = 0  # until a target is missed
        cpus, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
        self._setting = f"{title}: {cpus} CPUs, {platform.machine()}, load {load:.2f} at the start"
        print(self._setting)
        print(_ROW.format("", "figure", "peer", "ratio", "target", "").rstrip(), flush=True)

    def row(
        self,
        name: str,
        figure: float,
        unit: str,
        *,
        peer: tuple[str, float] | None = None,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """A target bounds the ratio to the peer, or without a peer the figure itself."""
        judged, judged_unit = (figure / peer[1], "x") if peer else (figure, unit)
        target, verdict, margin = "", "", None
        if at_most is not None or at_least is not None:
            sign, bound = ("<=", at_most) if at_most is not None else (">=", at_least)
            met = judged <= bound if at_most is not None else judged >= bound
            target, verdict = f"{sign} {shown(bound, judged_unit)}", "met" if met else "MISSED"
            self.status = self.status if met else MISSED
            if judged > 0 and bound > 0:
                margin = bound / judged if at_most is not None else judged / bound
        beside = f"{peer[0]} {shown(peer[1], unit)}" if peer else ""
        ratio = shown(judged, "x") if peer else ""
        cells = {"name": name, "figure": shown(figure, unit), "peer": beside, "ratio": ratio}
        cells |= {"target": target, "verdict": verdict}
        print(_ROW.format(*cells.values()).rstrip(), flush=True)
        if path := os.environ.get(ROWS_VARIABLE):
            with open(path, "a") as rows:
                print(json.dumps(cells | {"margin": margin, "setting": self._setting}), file=rows)


def chosen(
    parser: argparse.ArgumentParser, names: Sequence[str], cases: Mapping[str, Case]
) -> list[Case]:
    """The cases with those names, or all if none is named."""
    if unknown := set(names) - cases.keys():
        parser.error(f"there is no case {unknown.pop()}; there are {', '.join(cases)}")
    return [cases[name] for name in names or cases]


def shown(value: float, unit: str) -> str:
    if unit == "s" and abs(value) < 1:
        value, unit = value * 1000, "ms"
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits}{unit}" if unit in ("x", "%") else f"{digits} {unit}".rstrip()


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def medians(
    trials: Mapping[str, Callable[[], float]], rounds: int, pause_s: float = 0.2
) -> dict[str, float]:
    """The median of what each trial returns, after one round to warm up.

    The trials take turns, so a change in the machine's load reaches all alike. A random pause
    before each lets the last one's clean-up end, and keeps it out of step with any timer.
    """
    figures: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(1 + rounds):
        for name, trial in trials.items():
            time.sleep(pause_s * random.uniform(0.5, 1.5))
            figures[name].append(trial())
    return {name: statistics.median(values[1:]) for name, values in figures.items()}
