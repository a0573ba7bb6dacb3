"""A registry's index filled with MADE-UP records. No node or network is behind it."""

import itertools
import random
import time
from collections.abc import Iterable
from math import inf
from types import SimpleNamespace

from uemfs.model.query import parse
from uemfs.model.record import Facts, Patch, ServerRecord
from uemfs.model.resources import GrantSummary, Hold, Ticket, want_of
from uemfs.registry.index import Index, RecordSource
from uemfs.registry.placing.active_policy import ActivePolicy
from uemfs.registry.placing.apps import Apps
from uemfs.registry.placing.reserver import PendingJob, Reserver

NO_DATABASE = SimpleNamespace(setting=lambda name, kind, default: default)

_numbers = itertools.count()


def reserver_of(index: Index, policy: str = "pack", mesh: object = None) -> Reserver:
    return Reserver(mesh, index, ActivePolicy(NO_DATABASE, None, Apps(index, None, {}), policy, {}))


def pending_job(index: Index, terms: Iterable[str], user: str = "ann") -> PendingJob:
    job, query = f"root.{next(_numbers)}", parse(tuple(terms), index.counters)
    return PendingJob(Ticket(job, "first", 0), query, want_of(query, user, job), time.monotonic())


def set_grant(index: Index, name: str, job: str, grant: GrantSummary | None) -> None:
    """With the free amounts that follow from it, as a node would tell of them."""
    node = index.records[name]
    free = _free(node, filter(None, (node.grants | {job: grant}).values()))
    changed = {key: text for key, text in free.items() if node.info.get(key) != text}
    index.apply(index.sources[name], Patch(name, changed, {job: grant}))


def add_node(index: Index, source: RecordSource, info: dict[str, str], facts: Facts) -> None:
    node = ServerRecord(info["name"], {"kind": "node", "state": "up"} | info)
    index.apply(source, Patch(node.name, node.info | _free(node, ()), facts=facts, whole=True))


def _free(node: ServerRecord, grants: Iterable[GrantSummary]) -> dict[str, str]:
    amounts = [grant.amounts for grant in grants if not grant.inside]
    return {
        f"{counter}_free": str(node.total(counter) - sum(it.get(counter, 0) for it in amounts))
        for counter in node.counters
    }


class NodeMaker:
    """A small cluster with every sort of node, and random changes to it."""

    def __init__(self, dice: random.Random, count: int) -> None:
        self.index, self._dice, self._count = Index(), dice, count
        self._sources = RecordSource(), RecordSource(is_peer=True)
        for _ in range(count):
            self._join()

    def change(self) -> None:
        changes = self._join, self._forget, self._start, self._end, self._tag, self._hold
        self._dice.choices(changes, (2, 1, 16, 4, 5, 1))[0]()

    def _any(self) -> ServerRecord:
        return self._dice.choice(list(self.index.records.values()))

    def _apply(self, node: ServerRecord, **changes: object) -> None:
        self.index.apply(self.index.sources[node.name], Patch(node.name, **changes))

    def _join(self) -> None:
        dice, number = self._dice, self._dice.randrange(2 * self._count)
        info = {"name": f"n{number}", "rack": f"r{number % 3}", "load": "0"}
        info |= {"cpus": dice.choice("24468"), "gpus": dice.choice("002")}
        info["mem"] = str((dice.choice((4, 16)) << 30) - 4096 * number)
        rare = {"maxjobs": "1"}, {"os_partition": "x"}, {"counters": "licence", "licence": "1"}
        info |= dice.choice((*rare, {"fast": ""}, {"speed": "fast"}, {}, {}))
        users = dice.choice((("*", "root"), ("*", "root"), ("*",), ("bob",)))
        ends = dice.choice((inf, inf, inf, time.monotonic() + 3600))
        add_node(self.index, self._sources[number % 7 == 0], info, Facts(users=users, ends=ends))

    def _forget(self) -> None:
        self.index.remove(self._any().name)

    def _start(self) -> None:
        dice, node = self._dice, self._any()
        terms = (
            f"cpus={dice.randint(1, 3)}",
            f"mem={dice.choice('025')}G",
            f"gpus={dice.choice('001')}",
        )
        want = want_of(parse(terms), "ann")
        if all(amount <= node.free(counter) for counter, amount in node.share(want).items()):
            ends = time.monotonic() + dice.choice((inf, 600, 5000, 20_000))
            grant = GrantSummary("ann", node.share(want), ends, spot=dice.random() < 0.3)
            set_grant(self.index, node.name, f"other.{next(_numbers)}", grant)

    def _end(self) -> None:
        if (node := self._any()).grants:
            set_grant(self.index, node.name, self._dice.choice(list(node.grants)), None)

    def _tag(self) -> None:
        dice = self._dice
        state = dice.choice(("up", "up", "up", "down", "draining", "drained"))
        load = f"{dice.uniform(0, 3):.1f}"
        info = dice.choice(({"state": state}, {"load": load}, {"fast": dice.choice(("", None))}))
        self._apply(self._any(), info=info)

    def _hold(self) -> None:
        start = time.monotonic() + 1800
        holds = Hold(start, inf, user="bob"), Hold(start, inf, "peer.1", "bob", {"cpus": 2})
        self._apply(self._any(), holds=tuple(self._dice.sample(holds, self._dice.randrange(2))))
