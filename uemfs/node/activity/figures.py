"""Turns samples into the live figures of jobs, and into the node's measured load."""

from uemfs.model.live import Reading
from uemfs.model.units import format_number
from uemfs.node.activity.sampler import Sampler
from uemfs.node.activity.samples import Assignment, Sample
from uemfs.node.grant import Grant
from uemfs.node.members import Members
from uemfs.peer.profile import Profile

# A smaller change waits for the next regular report to the job's home.
STEP_CPUS = 0.1
STEP_MEM = 0.05  # of what it was
NODE_STEP_CPUS = 0.25  # and a smaller one here is not worth telling every registry above


class Figures:
    def __init__(self, profile: Profile, members: Members, sampler: Sampler) -> None:
        self._profile, self._members = profile, members
        self._told: dict[tuple[Grant, int], Reading] = {}
        self._shown = 0.0
        profile.show({"cpus_used": "0"})
        sampler.on_samples.append(self._sampled)
        sampler.on_assignment.append(self._assigned)

    def _sampled(self, samples: list[Sample]) -> None:
        before, self._told = self._told, {}
        for it in samples:
            grant, told = it.grant, before.get((it.grant, it.rank))
            used = round(it.used_s / it.span_s, 2)
            share = len(grant.pinned.get(it.rank) or grant.deed.cpus)
            reading = grant.readings[it.rank] = Reading(used, share, len(it.threads), it.mem)
            if not told or _differ(told, reading):
                told = reading
                self._members.on_news(grant)
            self._told[grant, it.rank] = told
        used = sum(it.used_s / it.span_s for it in samples)
        if abs(used - self._shown) >= NODE_STEP_CPUS or not samples:
            self._shown = used
            self._profile.show({"cpus_used": format_number(round(used, 2))})

    def _assigned(self, change: Assignment) -> None:
        grant, rank = change.grant, change.rank
        if rank in grant.readings:
            grant.readings[rank] = grant.readings[rank]._replace(share=len(change.cpus))
            self._members.on_news(grant)


def _differ(told: Reading, now: Reading) -> bool:
    return (
        (told.share, told.threads) != (now.share, now.threads)
        or abs(told.cpus_used - now.cpus_used) >= STEP_CPUS
        or abs(told.mem_used - now.mem_used) > STEP_MEM * told.mem_used
    )
