"""What one parent or peer has yet to be told. Changes pile up into one delta while it is busy."""

import asyncio
import time
from collections import deque

from uemfs.model.record import Patch, Record
from uemfs.peer.channel import Channel, note_frame
from uemfs.peer.messages.server import Update
from uemfs.registry.index import Index, whole

NEWS_DELAY_S = 0.05  # news rides along with the next change, or goes by itself after this
MAX_NEWS_LINES = 100_000
MAX_TRACE_BYTES = 32 << 20


class Backlog:
    """The latest lines of the trace, whose lengths differ too much for a count to bound them."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._bytes = 0

    def add(self, lines: list[bytes]) -> None:
        self._lines += lines
        self._bytes += sum(map(len, lines))
        while self._bytes > MAX_TRACE_BYTES:
            self._bytes -= len(self._lines.popleft())

    def take(self) -> list[bytes]:
        lines, self._lines, self._bytes = list(self._lines), deque(), 0
        return lines


class Feed:
    def __init__(self, channel: Channel, index: Index) -> None:
        self._link, self._index = channel.link, index
        self._patches: dict[str, Patch] = {}
        self._events: deque[bytes] = deque(maxlen=MAX_NEWS_LINES)
        self._history: deque[bytes] = deque(maxlen=MAX_NEWS_LINES)
        self._trace = Backlog()
        self._timer: asyncio.TimerHandle | None = None
        self._link.preface = self._frame
        index.on_record.append(self._changed)
        self._link.on_close.append(lambda: index.on_record.remove(self._changed))
        for name, record in index.records.items():
            self._changed(record, Patch(name, whole=True))

    def tell(self, events: list[bytes], history: list[bytes], trace: list[bytes]) -> None:
        self._events += events
        self._history += history
        self._trace.add(trace)
        if not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(NEWS_DELAY_S, self._link.offer_preface)

    def _changed(self, record: Record, patch: Patch) -> None:
        name = record.name
        if self._index.sources[name].is_peer:
            if not patch.whole:
                return
            self._patches[name] = Patch(name, {"state": "down"})  # if it was ours, it has left
        elif patch.whole:
            self._patches[name] = Patch(name, whole=True)
        else:
            _merge(self._patches.setdefault(name, Patch(name)), patch)
        self._link.offer_preface()

    def _frame(self) -> bytes:
        records = self._index.records
        patches = [
            whole(records[name]) if patch.whole else patch
            for name, patch in self._patches.items()
            if name in records
        ]
        lines = list(self._events), list(self._history), self._trace.take()
        update = Update(time.monotonic(), patches, *lines)
        self._patches = {}
        self._events.clear()
        self._history.clear()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        return note_frame(update)


def _merge(pending: Patch, patch: Patch) -> None:
    if not pending.whole:
        pending.info.update(patch.info)
        pending.claims.update(patch.claims)
        pending.holds = pending.holds if patch.holds is None else patch.holds
        pending.facts = patch.facts or pending.facts
