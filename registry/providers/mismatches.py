"""Allocations whose nodes turned out not to suit the jobs that they were asked for.

Each costs the user time or money, so after a few the provider is not asked for such jobs again.
"""

from collections.abc import Set
from dataclasses import dataclass, field

from uemfs.model.query import Terms

MAX_IN_A_ROW = 3


@dataclass
class Mismatch:
    in_a_row: int = 0
    why: str = ""  # of the latest
    hosts: set[str] = field(default_factory=set)


class Mismatches:
    def __init__(self) -> None:
        self._tallies: dict[Terms, Mismatch] = {}

    def add(self, terms: Terms, why: str, host: str = "") -> None:
        tally = self._tallies.setdefault(terms, Mismatch())
        tally.in_a_row, tally.why = tally.in_a_row + 1, why
        tally.hosts |= {host} if host else set()

    def reset(self, terms: Terms) -> None:
        """Another allocation has served."""
        if tally := self._tallies.get(terms):
            tally.in_a_row = 0

    def keep_only(self, waiting: Set[Terms]) -> None:
        """So a user who has fixed the cause can submit the jobs again."""
        self._tallies = {terms: it for terms, it in self._tallies.items() if terms in waiting}

    def of(self, terms: Terms) -> Mismatch:
        return self._tallies.get(terms) or Mismatch()

    def refusal(self, terms: Terms) -> str:
        if (tally := self.of(terms)).in_a_row < MAX_IN_A_ROW:
            return ""
        return (
            f"{tally.why}; after {tally.in_a_row} such allocations it asks for no more,"
            " until these jobs are killed and submitted again"
        )
