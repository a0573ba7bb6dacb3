"""A MODEL: `match` beside exhaustive search and first-fit, on 0 to 4 mOS nodes out of 4.

Nothing runs. examples/mos_study.toml says which figures are a study's and which are assumed.
"""

import sys
import tomllib
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.report import Report
from uemfs.policies import settings
from uemfs.policies.experience import Experience
from uemfs.policies.modelled import model, search
from uemfs.policies.modelled.replay import ModelPlacement, by_policy, replay

STUDY = Path(__file__).parents[1] / "examples/mos_study.toml"


def study(mos_nodes: int) -> dict[str, Any]:
    document = tomllib.loads(STUDY.read_text())
    document["nodes"]["mos"]["count"] = mos_nodes
    document["nodes"]["linux"]["count"] = 4 - mos_nodes
    return document


def schedules(document: dict[str, Any]) -> dict[str, list[ModelPlacement]]:
    """`match` has no rules: it knows each application from one earlier run."""
    plain, cluster = settings.check({}, {}), model.from_table(document)
    match, learnt = by_policy("match", plain), Experience({})
    replay(cluster, plain, match, learnt)
    without_yod = model.from_table(document, use_launchers=False)
    return {
        "match": replay(cluster, plain, match, learnt),
        "exhaustive": search.best(cluster, plain),
        "first-fit": replay(without_yod, plain, by_policy("first-fit", plain), Experience({})),
    }


def compare(document: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The run time of each application, by policy."""
    return {
        policy: {placed.job.query.app: placed.seconds for placed in schedule}
        for policy, schedule in schedules(document).items()
    }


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
