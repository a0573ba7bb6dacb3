"""A SIMULATED node, cheap enough that thousands fit in one process.

On the wire it is a node: it has a certificate and a TLS connection of its own, and the daemons'
9P link, heartbeats and messages. Behind that there is no machine. Its hardware is made up, its
ledger is in memory, it cannot be dialled, and every command succeeds at once without running.
"""

import asyncio
import errno
import os
import time
from dataclasses import dataclass, field

import msgspec

from uemfs.model import tags
from uemfs.model.names import home_of
from uemfs.model.outcome import Outcome
from uemfs.model.record import Facts, Patch, ServerRecord
from uemfs.model.resources import GrantSummary, Ticket
from uemfs.node.grants.reports import FIRST_REPORT_S
from uemfs.peer.channel import Answers, Channel, Envelope, encode
from uemfs.peer.concurrency import Changes, TaskSet
from uemfs.peer.link import Link
from uemfs.peer.messages import PROTOCOL
from uemfs.peer.messages.home import GrantStatus, Report
from uemfs.peer.messages.node import Discard, Kill, Reserve, Reserved, Start
from uemfs.peer.messages.server import CommandServer, Hello, Update
from uemfs.peer.requests import NEIGHBOUR, NOBODY, Caller, Request, answer_decoder
from uemfs.registry.index import whole

_SERVED = {it.__name__: it for it in (Reserve, Start, Kill, Discard, CommandServer)}


@dataclass
class _Grant:
    status: GrantStatus
    user: str
    changes: Changes = field(default_factory=Changes)


class SimulatedNode:
    def __init__(self, info: dict[str, str], users: tuple[str, ...], tasks: TaskSet) -> None:
        self.name = info["name"]
        self.channel: Channel | None = None
        self._record = ServerRecord(self.name, info, facts=Facts(os.urandom(4).hex(), users))
        self._record.info |= self._free({})
        self._grants: dict[Ticket, _Grant] = {}
        self._tasks = tasks

    async def join(self, link: Link) -> None:
        channel = self.channel = Channel(link, self._answer, lambda channel, kind, body: None)
        await self._call(
            NEIGHBOUR, Hello(PROTOCOL, self.name, self._record.facts.incarnation, True)
        )
        channel.tell(Update(time.monotonic(), [whole(self._record)]))

    def show(self, info: dict[str, str | None], grants: dict | None = None) -> None:
        known = self._record.info
        changed = {key: value for key, value in info.items() if known.get(key) != value}
        patch = Patch(self.name, changed, grants or {})
        self._record.apply(patch)
        self.channel.tell(Update(time.monotonic(), [patch]))

    async def _call(self, to: str, request: Request, caller: Caller = NOBODY) -> object:
        kind, body = type(request), msgspec.Raw(encode(request))
        answers = await self.channel.ask(Envelope([to], self.name, caller, kind.__name__, body))
        if answers.failures:
            raise OSError(*answers.failures[to])
        return answer_decoder(kind).decode(answers.results[to])

    async def _answer(self, channel: Channel, envelope: Envelope) -> Answers:
        answers = Answers()
        try:
            if envelope.kind not in _SERVED:
                raise OSError(errno.EOPNOTSUPP, f"a simulated node serves no {envelope.kind}")
            request = msgspec.msgpack.decode(envelope.body, type=_SERVED[envelope.kind])
            answers.results[envelope.to[0]] = msgspec.Raw(encode(self._serve(request)))
        except OSError as error:
            answers.fail(envelope.to[0], error)
        return answers

    def _serve(self, request: Request) -> object:
        match request:
            case Reserve():
                return self._reserve(request)
            case Start(ticket) if grant := self._grants.get(ticket):
                grant.status.outcomes = {request.nodes.index(self.name): Outcome("done", 0)}
                self._give_back(ticket)
                grant.changes.notify()
                return {}
            case Start():
                raise OSError(errno.ENOENT, f"its reservation on {self.name} is gone")
            case Kill(ticket) if ticket in self._grants and self._grants[ticket].status.outcomes:
                return True
            case Kill(ticket) | Discard(ticket):
                self._forget(ticket)
                return False if isinstance(request, Kill) else None
            case CommandServer(command):
                return self.show(tags.changes(command.verb, command.words, {}, tags.NODE_KEYS))
        raise AssertionError(request)

    def _reserve(self, request: Reserve) -> Reserved:
        want, now = request.want, time.monotonic()
        if want.job in self._record.grants or self._record.obstacle(want, now):
            return Reserved()
        summary = GrantSummary(want.user, self._record.share(want), now + want.time_s)
        self.show(self._free(self._record.grants | {want.job: summary}), {want.job: summary})
        grant = self._grants[request.ticket] = _Grant(GrantStatus(request.ticket), want.user)
        self._tasks.start(self._report(request.ticket, grant))
        return Reserved(summary.amounts)

    def _give_back(self, ticket: Ticket) -> None:
        if ticket.job in self._record.grants:
            others = {job: it for job, it in self._record.grants.items() if job != ticket.job}
            self.show(self._free(others), {ticket.job: None})

    def _forget(self, ticket: Ticket) -> None:
        if grant := self._grants.pop(ticket, None):
            self._give_back(ticket)
            grant.changes.notify()

    def _free(self, grants: dict[str, GrantSummary]) -> dict[str, str]:
        def left(counter: str) -> int:
            used = sum(summary.amounts.get(counter, 0) for summary in grants.values())
            return self._record.total(counter) - used

        return {f"{counter}_free": str(left(counter)) for counter in self._record.counters}

    async def _report(self, ticket: Ticket, grant: _Grant) -> None:
        """When a real node would: soon after the grant, at its end, and as often as told."""
        status, pause_s = grant.status, FIRST_REPORT_S
        while True:
            await grant.changes.until(
                lambda: status.outcomes or ticket not in self._grants, pause_s
            )
            if ticket not in self._grants:
                return
            had_ended = bool(status.outcomes)
            try:
                answer = await self._call(home_of(ticket.job), Report([status]), Caller(grant.user))
            except OSError:
                await asyncio.sleep(FIRST_REPORT_S)
                continue
            if had_ended or answer.rulings[0] in ("kill", "discard"):
                self._forget(ticket)
            pause_s = FIRST_REPORT_S if answer.rulings[0] == "wait" else answer.again_in_s
