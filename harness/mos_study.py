"""A MODEL: the schedules that `match`, exhaustive search and first-fit make for the mOS study.

Nothing runs. examples/mos_study.toml says which figures are a study's and which are assumed.
"""

import tomllib
from pathlib import Path
from typing import Any

from uemfs.policies import settings
from uemfs.policies.app_history import AppHistory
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
    match, learnt = by_policy("match", plain), AppHistory({})
    replay(cluster, plain, match, learnt)
    without_yod = model.from_table(document, use_launchers=False)
    return {
        "match": replay(cluster, plain, match, learnt),
        "exhaustive": search.best(cluster, plain),
        "first-fit": replay(without_yod, plain, by_policy("first-fit", plain), AppHistory({})),
    }


def compare(document: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The run time of each application, by policy."""
    return {
        policy: {placed.job.query.app: placed.seconds for placed in schedule}
        for policy, schedule in schedules(document).items()
    }
