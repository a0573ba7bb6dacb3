"""Placement policies. Each is a module with one pure function:

def place(request: Request, cluster: Cluster, now: float) -> Proposal
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

__all__ = ["Cluster", "Node", "Proposal", "Request"]


class Node(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def info(self) -> Mapping[str, str]:
        """Its tags, and all else in its `info` file."""

    @property
    def load(self) -> float: ...

    def total(self, counter: str) -> int: ...

    def free(self, counter: str) -> int: ...


@dataclass(frozen=True)
class Request:
    user: str
    terms: Sequence[str]
    num: int  # how many nodes it needs
    amounts: Mapping[str, int]  # of each counter, on each node
    time_s: float | None
    app: str


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]  # those that satisfy the terms and have room now, by name


@dataclass(frozen=True)
class Proposal:
    """Nodes, best first. One that is left out is not used; with too few, the job is not placed."""

    nodes: Sequence[Node]
    reason: str
