"""This server's neighbours: one parent, its children and its peers, and the way to any server."""

import errno
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import msgspec

from uemfs.model.record import Patch
from uemfs.peer.channel import Channel
from uemfs.peer.concurrency import Changes
from uemfs.peer.identity import EVERYONE, Identity
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages import PROTOCOL
from uemfs.peer.messages.registry import Admit, CutOff
from uemfs.peer.messages.server import Hello, Lineage, Update
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.requests import TOP, Message
from uemfs.registry.event_log import EventLog
from uemfs.registry.feed import MAX_NEWS_BYTES, MAX_TRACE_BYTES, Backlog, UpdateFeed
from uemfs.registry.index import Index, RecordSource, whole

Ancestors = list[tuple[str, tuple[str, ...]]]

log = logging.getLogger(__name__)


@dataclass
class Neighbour:
    """A child or a peer."""

    channel: Channel
    source: RecordSource
    dialled_by: str


class Hierarchy:
    def __init__(self, mesh: Mesh, index: Index, event_log: EventLog, profile: OwnRecord) -> None:
        self.parent: Channel | None = None
        self.ancestors: Ancestors = []  # the parent first; kept while there is none
        self.has_queues = False  # named ones, or a prime shift
        self.top_has_queues = False
        self.neighbours: dict[str, Neighbour] = {}
        self.changes = Changes()  # of the parent or the ancestors
        self.on_lineage: list[Callable[[], None]] = []
        self._mesh, self._index, self._event_log, self._profile = mesh, index, event_log, profile
        self._feeds: dict[Channel, UpdateFeed] = {}
        self._lineages: WeakKeyDictionary[Channel, Lineage] = WeakKeyDictionary()
        self._unsent_history = Backlog(MAX_NEWS_BYTES)
        self._unsent_trace = Backlog(MAX_TRACE_BYTES)
        here = RecordSource()
        index.apply(here, whole(profile.record))
        profile.on_change = lambda patch: index.apply(here, patch)
        event_log.pass_on = self._pass_on
        mesh.route = self._route
        mesh.serve(Hello, self._welcome)
        mesh.serve(Admit, self._admit)
        mesh.serve(CutOff, self._lost_parent)
        mesh.hear(Update, self._update)
        mesh.hear(Lineage, self._lineage_changed)

    @property
    def is_node(self) -> bool:
        return self._profile.record.is_node

    def hello(self, as_peer: bool) -> Hello:
        incarnation = self._profile.record.facts.incarnation
        return Hello(PROTOCOL, self._mesh.name, incarnation, self.is_node, as_peer)

    def attach(self, parent: Channel, lineage: Lineage) -> None:
        """An earlier parent's link is left for the caller to close, once the new one is known."""
        self.parent = parent
        parent.link.on_close.append(lambda: self._orphan(parent))
        self._feed(parent).tell([], self._unsent_history.take(), self._unsent_trace.take())
        for neighbour in list(self.neighbours.values()):
            if neighbour.source.is_peer:
                neighbour.channel.link.close("only roots are peers")
        # A note that came right behind its answer to our hello has been heard first.
        self._lineage_changed(self._lineages.get(parent, lineage), parent)

    def join(self, channel: Channel, is_peer: bool, dialled_by: str) -> Neighbour:
        name = channel.name
        if earlier := self.neighbours.get(name):
            # When two peers dial each other at once, both keep the same link.
            if is_peer and earlier.source.is_peer and earlier.dialled_by < dialled_by:
                raise OSError(errno.EALREADY, f"{name} is a peer of {self._mesh.name} already")
            earlier.channel.link.close("it has connected anew")
        neighbour = self.neighbours[name] = Neighbour(
            channel, RecordSource(channel, is_peer), dialled_by
        )
        channel.link.on_close.append(lambda: self._part_with(neighbour))
        return neighbour

    def share_with(self, peer: Channel) -> None:
        self._feed(peer)

    def flood(self, note: Message, came: Channel | None) -> None:
        """Pass a note on to the children, and to the peers if it began here."""
        for neighbour in self.neighbours.values():
            if came is None or not neighbour.source.is_peer:
                neighbour.channel.tell(note)

    def disown(self, name: str) -> None:
        """Stop expecting a lost ancestor back."""
        if self.is_cut_off and name in dict(self.ancestors):
            self.ancestors = []
            self._tell_lineage()

    def _route(self, name: str, came: Channel | None) -> Channel | None:
        from_beside = came is not None and self._is_peer(came)
        upward = self.parent if came is not self.parent and not from_beside else None
        if name == TOP:
            return upward
        record, source = self._index.records.get(name), self._index.sources.get(name)
        if record and source and record.state != "down":
            turns_back = source.channel is came or (from_beside and source.is_peer)
            if source.channel and not turns_back:
                return source.channel
        if upward:
            return upward
        if record or from_beside or self.ancestors:
            raise OSError(errno.EHOSTDOWN, f"{name} is down or out of reach; try again later")
        raise OSError(errno.ENOENT, f"no server is named {name}; `ls nodes` lists the nodes")

    @property
    def is_cut_off(self) -> bool:
        return bool(self.ancestors) and not self.parent

    async def _lost_parent(self, request: CutOff, origin: Origin) -> str:
        return self.ancestors[0][0] if self.is_cut_off else ""

    def _is_peer(self, channel: Channel) -> bool:
        neighbour = self.neighbours.get(channel.name)
        return neighbour is not None and neighbour.source.is_peer

    async def _welcome(self, hello: Hello, origin: Origin) -> Lineage:
        channel = origin.channel
        if channel is None or origin.server != channel.name:
            raise OSError(errno.EINVAL, "a server must join in person")
        self._check(hello, channel.link.identity)
        try:
            await self._mesh.call(TOP, Admit(hello.name, hello.incarnation))
        except OSError as error:
            if error.errno != errno.EHOSTDOWN:
                raise
        self._check(hello, channel.link.identity)  # much may have changed meanwhile
        self._refuse_namesake(hello.name, hello.incarnation)
        self.join(channel, hello.as_peer, hello.name)
        if hello.as_peer:
            self._feed(channel)
        log.info("%s has joined%s", hello.name, " as a peer" if hello.as_peer else "")
        return self._lineage()

    def _check(self, hello: Hello, identity: Identity) -> None:
        me, own_users = self._mesh.name, self._profile.record.facts.users
        if hello.protocol != PROTOCOL:
            fault = f"{me} speaks protocol {PROTOCOL}, not {hello.protocol}; upgrade the older"
        elif self.is_node:
            fault = f"{me} is a node; a parent or peer must be a registry"
        elif (hello.name, hello.is_node) != (identity.name, identity.role == "node"):
            fault = f"its certificate is that of the {identity.role} {identity.name}"
        elif not hello.is_node and EVERYONE in own_users and EVERYONE not in identity.users:
            fault = f"a personal registry cannot join {me}, which serves everyone"
        elif self.parent and hello.as_peer:
            fault = f"{me} has a parent, and only roots are peers"
        elif self.parent and hello.name in dict(self.ancestors):
            fault = f"{hello.name} is above {me}, so it cannot be beneath it too"
        else:
            return
        raise OSError(errno.EPERM, fault)

    async def _admit(self, request: Admit, origin: Origin) -> None:
        self._refuse_namesake(request.name, request.incarnation)

    def _refuse_namesake(self, name: str, incarnation: str) -> None:
        record = self._index.records.get(name)
        if record and record.state != "down" and record.facts.incarnation != incarnation:
            raise OSError(
                errno.EEXIST,
                f"another daemon named {name} is up at {record.info.get('addr')};"
                " stop it, or give this one another `name`",
            )

    def _part_with(self, neighbour: Neighbour) -> None:
        name = neighbour.channel.name
        if self.neighbours.get(name) is neighbour:
            del self.neighbours[name]
            log.info("%s has left", name)
        self._index.lose(neighbour.source)

    def _orphan(self, parent: Channel) -> None:
        if self.parent is parent:
            self.parent = None
            self._tell_lineage()

    def _lineage(self) -> Lineage:
        above = self.ancestors if self.parent else []
        has_queues = self.top_has_queues if self.ancestors else self.has_queues
        return Lineage([(self._mesh.name, self._mesh.addresses), *above], has_queues)

    def _lineage_changed(self, lineage: Lineage, channel: Channel) -> None:
        self._lineages[channel] = lineage
        if channel is not self.parent:
            return
        if self._mesh.name in dict(lineage.ancestors):
            channel.link.close("it is beneath this server")
        else:
            self.ancestors, self.top_has_queues = lineage.ancestors, lineage.has_queues
            self._tell_lineage()

    def _tell_lineage(self) -> None:
        self.flood(self._lineage(), None)
        self.changes.notify()
        for listener in self.on_lineage:
            listener()

    def _feed(self, channel: Channel) -> UpdateFeed:
        feed = self._feeds[channel] = UpdateFeed(channel, self._index)
        channel.link.on_close.append(lambda: self._feeds.pop(channel))
        return feed

    def _pass_on(self, events: list[bytes], history: list[bytes], trace: list[bytes]) -> None:
        if self.is_cut_off:
            self._unsent_history.add(history)
            self._unsent_trace.add(trace)
        for channel, feed in self._feeds.items():
            if self.parent in (None, channel):
                feed.tell(events, history, trace)

    def _update(self, update: Update, channel: Channel) -> None:
        neighbour = self.neighbours.get(channel.name)
        if not neighbour or neighbour.channel is not channel:
            return
        identity, shift_s = channel.link.identity, time.monotonic() - update.clock
        for patch in update.patches:
            if patch.name == identity.name or identity.role == "registry":
                self._index.apply(neighbour.source, _received(patch, identity, shift_s))
        if any(lines := (update.events, update.history, update.trace)):
            self._event_log.hear(*lines, not neighbour.source.is_peer)


def _received(patch: Patch, sender: Identity, shift_s: float) -> Patch:
    """On our clock, and serving no user that the sender's certificate does not cover."""
    if patch.claims:
        patch.claims = {job: it and it.shifted(shift_s) for job, it in patch.claims.items()}
    if patch.holds:
        patch.holds = tuple(hold.shifted(shift_s) for hold in patch.holds)
    if patch.facts:
        patch.facts = msgspec.structs.replace(patch.facts, ends=patch.facts.ends + shift_s)
    if patch.facts and patch.facts.users != sender.users:
        claimed = Identity(patch.name, "node", patch.facts.users)
        both = {*claimed.users, *sender.users}
        users = sorted(user for user in both if claimed.covers(user) and sender.covers(user))
        patch.facts = msgspec.structs.replace(patch.facts, users=tuple(users))
    return patch
