"""Clearing a node of its spot jobs, all at once, for a regular job that needs their room."""

import signal

from uemfs.model.resources import Want
from uemfs.node.grants.grant import Grant
from uemfs.node.grants.lifecycle import Grants

GRACE_S = 0.3  # from TERM to KILL, so that the regular job starts within a second
KILL_WAIT_S = 3.0  # for processes that not even KILL ends at once


class Preemption:
    def __init__(self, grants: Grants, node: str) -> None:
        self._grants, self._resources, self._node = grants, grants.resources, node
        self._under_way = 0

    async def make_room(self, want: Want) -> bool:
        """False for a spot job that must not take the room that is being made for another."""
        if want.spot and self._under_way:
            return False
        if self._resources.must_preempt(want) and not self._resources.obstacle(want):
            self._under_way += 1
            try:
                await self._clear(f"preempted on {self._node} by {want.job}")
            finally:
                self._under_way -= 1
        return True

    async def _clear(self, why: str) -> None:
        grants = self._resources.grants.values()
        victims = [it for it in grants if it.record.want.spot and not it.record.want.inside]
        for victim in victims:
            for inner in reversed(self._within(victim)):
                self._grants.revoke(inner, f"{victim.job}, in which it ran, was {why}")
            self._grants.revoke(victim, why, preempted=True)

        def are_gone() -> bool:
            return all(victim.freed for victim in victims)

        if not await self._grants.changes.until(are_gone, GRACE_S):
            for grant in (it for victim in victims for it in (victim, *self._within(victim))):
                for process in grant.processes.values():
                    process.signal(signal.SIGKILL)
            await self._grants.changes.until(are_gone, KILL_WAIT_S)

    def _within(self, grant: Grant) -> list[Grant]:
        return [
            it for inner in self._resources.inside(grant) for it in (inner, *self._within(inner))
        ]
