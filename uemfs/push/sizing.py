"""How many nodes a pipeline asks for, and how many CPUs on each.

It is a single request, so it is granted whole or waits whole, and pipelines cannot deadlock.
"""

import errno
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from uemfs.client.job import shortfall
from uemfs.client.search import infos, partly
from uemfs.client.session import Session
from uemfs.client.text import join
from uemfs.model import query
from uemfs.push.plan import Stage, widened

MAX_DEFAULT_WIDTH = 16

_MAX_AWAY = 60  # names that are sure to fit in one term


class PipelineSize(NamedTuple):
    nodes: int
    cpus: int  # on each

    @property
    def total(self) -> int:
        return self.nodes * self.cpus


def fit(session: Session, terms: str, stages: Sequence[Stage]) -> tuple[list[Stage], int, str]:
    """The stages with their widths, and how many nodes to ask for by what terms; or ENOENT.

    Each member gets a CPU if there are enough. Otherwise stages share them, but the members
    of one stage never do. CPUs that are free now are better than more of them later.
    """
    found, _ = partly(lambda: infos(session, "kind=node"))  # cut off, it has those in reach
    known = {node["name"]: node["state"] for node in found}
    # In a path, a node's bare name leads to its own directory, where no term can follow.
    terms = join(*(f"name={it}" if it.lower() in known else it for it in terms.split("/")))
    asked = query.parse(tuple(filter(None, terms.split("/"))))
    if asked.spot:
        raise OSError(errno.EINVAL, "a pipeline cannot be `spot`, since it cannot run again")
    if short := shortfall(session, terms):
        raise OSError(errno.ENOENT, f"no nodes can run it, since {short}")
    nodes = {name for name, state in known.items() if state == "up"}
    away = sorted(known.keys() - nodes)
    # The tree counts on nodes that are down or drained, and we might wait for those for ever.
    present = join(terms, f"name!={','.join(away[:_MAX_AWAY])}" if away else "")

    @cache
    def free(cpus: int) -> int:
        return sum(it in nodes for it, _ in session.listdir(join("wait", terms, f"cpus={cpus}")))

    @cache
    def possible(cpus: int) -> int:
        counts = [asked.num] if "num" in asked.requests else range(1, len(nodes) + 1)
        enough = bisect_left(counts, True, key=lambda it: not _exists(session, present, it, cpus))
        return counts[enough - 1] if enough else 0

    least = asked.amounts["cpus"]
    default = max(2, min(possible(least), MAX_DEFAULT_WIDTH))
    default = min(default, _best(asked, possible, default).total or 1)
    stages = widened(stages, default)
    widest = max(stages, key=lambda stage: stage.width)
    wanted = sum(stage.width for stage in stages)
    for count in (free, possible):
        if (size := _best(asked, count, wanted)).total >= widest.width:
            return stages, size.nodes, _terms_for(terms, size)
    raise OSError(
        errno.ENOENT,
        f"the pipeline is too big: stage {stages.index(widest) + 1} ({widest.title}) needs a CPU"
        f" for each of its {widest.width} members, and the most that one job can get"
        f" of {terms or 'the cluster'} is {size.total} (num={size.nodes}/cpus={size.cpus})"
        + (f" while {', '.join(away[:5])} cannot be used" if away else ""),
    )


def _terms_for(terms: str, size: PipelineSize) -> str:
    return join(terms, f"num={size.nodes}/cpus={size.cpus}")


def _best(asked: query.Query, count: Callable[[int], int], wanted: int) -> PipelineSize:
    """The most widely spread that is large enough, or else the largest.

    `count` says how many nodes could give so many CPUs.
    """
    least, has_num = asked.amounts["cpus"], "num" in asked.requests
    best = PipelineSize(0, least)
    for cpus in [least] if asked.has_cpus else range(least, wanted + 1):
        nodes = asked.num if has_num else min(count(cpus), -(-wanted // cpus))
        if not 0 < nodes <= count(cpus):
            break
        best = max(best, PipelineSize(nodes, cpus), key=lambda size: size.total)
        if best.total >= wanted:
            break
    return best


def _exists(session: Session, terms: str, nodes: int, cpus: int) -> bool:
    try:
        session.stat(join("cloud", _terms_for(terms, PipelineSize(nodes, cpus))))
    except FileNotFoundError:
        return False
    return True
