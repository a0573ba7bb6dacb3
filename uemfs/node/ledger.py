"""Who has which of this node's resources. It is the sole authority on them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice

from uemfs.model.record import Patch
from uemfs.model.resources import Amounts, Claim, Ticket, Want
from uemfs.node.grant import Deed, Grant
from uemfs.peer.profile import Profile


class Ledger:
    def __init__(self, profile: Profile, totals: Amounts) -> None:
        self.grants: dict[str, Grant] = {}  # by job; those that hold resources
        self.on_change: Callable[[], None] = lambda: None
        self._profile, self._totals = profile, totals
        self._used: Counter[str] = Counter()
        self._inner: dict[str, set[Grant]] = {}
        self._in_use: dict[str, tuple[set[int], set[int]]] = {}  # CPUs and GPUs, by outer job
        self.resize(totals)

    def resize(self, totals: Amounts) -> None:
        self._totals = self._totals | totals
        self._profile.show({key: str(total) for key, total in totals.items()} | self._free())

    def idle_cpus(self) -> list[int]:
        """Positions among those that the node offers."""
        used = self._in_use.get("", (set(), set()))[0]
        return [position for position in range(self._totals["cpus"]) if position not in used]

    def obstacle(self, want: Want) -> str:
        outer = self.grants.get(want.inside)
        if outer and (outer.closing or outer.is_spent):
            return f"{want.inside} has ended"
        return self._profile.record.obstacle(want, time.monotonic())

    def must_preempt(self, want: Want) -> bool:
        return self._profile.record.must_preempt(want)

    def draft(self, ticket: Ticket, want: Want) -> Deed:
        """What granting it would give. There must be no obstacle."""
        amounts = self._profile.record.share(want)
        outer = self.grants[want.inside].deed if want.inside else None
        used_cpus, used_gpus = self._in_use.get(want.inside, (set(), set()))
        cpus = outer.cpus if outer else range(self._totals["cpus"])
        gpus = outer.gpus if outer else range(self._totals["gpus"])
        return Deed(
            ticket,
            want,
            amounts,
            _first_free(cpus, used_cpus, amounts["cpus"]),
            _first_free(gpus, used_gpus, amounts.get("gpus", 0)),
            time.time() + want.time_s,
        )

    def enter(self, grant: Grant) -> None:
        deed, inside = grant.deed, grant.deed.want.inside
        self.grants[grant.job] = grant
        cpus, gpus = self._in_use.setdefault(inside, (set(), set()))
        cpus.update(deed.cpus)
        gpus.update(deed.gpus)
        if inside:
            self._inner.setdefault(inside, set()).add(grant)
        else:
            self._used.update(deed.amounts)
        self.publish(grant)

    def publish(self, grant: Grant) -> None:
        deed, want = grant.deed, grant.deed.want
        ends = deed.ends_at - time.time() + time.monotonic()
        claim = Claim(want.user, deed.amounts, ends, want.inside, want.spot, want.app)
        self._publish(grant.job, claim)

    def free(self, grant: Grant) -> None:
        deed, inside = grant.deed, grant.deed.want.inside
        del self.grants[grant.job]
        grant.freed = True
        cpus, gpus = self._in_use[inside]
        cpus.difference_update(deed.cpus)
        gpus.difference_update(deed.gpus)
        if inside:
            self._inner[inside].remove(grant)
            if not self._inner[inside]:
                del self._inner[inside], self._in_use[inside]
        else:
            self._used.subtract(deed.amounts)
        self._publish(grant.job, None)

    def inside(self, grant: Grant) -> list[Grant]:
        return [] if grant.freed else list(self._inner.get(grant.job, ()))

    def around(self, grant: Grant) -> Grant | None:
        return self.grants.get(grant.deed.want.inside)

    def _publish(self, job: str, claim: Claim | None) -> None:
        self._profile.publish(Patch(self._profile.name, self._free(), {job: claim}))
        self.on_change()

    def _free(self) -> dict[str, str | None]:
        # Below zero, a node has been restarted with less than its running jobs were given.
        return {
            f"{key}_free": str(max(0, it - self._used[key])) for key, it in self._totals.items()
        }


def _first_free(ids: Iterable[int], used: set[int], count: int) -> tuple[int, ...]:
    return tuple(islice((it for it in ids if it not in used), count))
