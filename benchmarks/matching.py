"""A MODEL: `match` beside exhaustive search and first-fit, on 0 to 4 mOS nodes out of 4.

Nothing runs. examples/mos_study.toml says which figures are a study's and which are assumed.
"""

import sys
from itertools import permutations
from statistics import fmean
from typing import Any

from benchmarks.report import Report
from harness.mos_study import compare, schedules, study
from uemfs.policies.modelled import search


def in_pairs(document: dict[str, Any]) -> dict[str, float]:
    """The mean turnaround when two applications arrive together, over every ordered pair."""
    jobs = [{"terms": job["terms"]} for job in document["jobs"]]
    results = [schedules(document | {"jobs": list(pair)}) for pair in permutations(jobs, 2)]
    return {policy: fmean(search.turnaround(it[policy]) for it in results) for policy in results[0]}


def main() -> int:
    report = Report("A model of placement on mOS and Linux")
    for mos_nodes in range(5):
        times, pairs = compare(study(mos_nodes)), in_pairs(study(mos_nodes))
        for app, best in (*times["exhaustive"].items(), ("two at once", pairs["exhaustive"])):
            match, first = (times[it].get(app, pairs[it]) for it in ("match", "first-fit"))
            where, peer = f"{mos_nodes} mOS, {app}", ("exhaustive", best)
            report.row(f"{where}: match", match, "s", peer=peer, at_most=1.01)
            report.row(f"{where}: first-fit, no yod", first, "s", peer=peer)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
