"""Limiting how many task lists have their databases open, since each takes two descriptors."""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable

IDLE_S = 1.0
MAX_OPEN_IDLE = 8  # of lists that do not run; closing one may take a sync, so they are few

_SHARE_OF_DESCRIPTORS = 8  # one running list may be open for each so many

Close = Callable[[], None]


class Connections:
    """Closes the databases that were used longest ago. Each opens itself again when it is used."""

    def __init__(self) -> None:
        self._running: OrderedDict[Close, None] = OrderedDict()
        self._idle: OrderedDict[Close, None] = OrderedDict()
        self._max_running = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS
        self._timer: asyncio.TimerHandle | None = None

    def use(self, close: Close, is_running: bool) -> None:
        self.forget(close)
        if is_running:
            _admit(self._running, close, self._max_running)
        else:
            _admit(self._idle, close, MAX_OPEN_IDLE)
            if not self._timer:
                self._timer = asyncio.get_running_loop().call_later(IDLE_S, self._close_idle)

    def forget(self, close: Close) -> None:
        self._running.pop(close, None)
        self._idle.pop(close, None)

    def _close_idle(self) -> None:
        self._timer = None
        while self._idle:
            self._idle.popitem()[0]()


def _admit(opened: OrderedDict[Close, None], close: Close, limit: int) -> None:
    opened[close] = None
    if len(opened) > limit:
        opened.popitem(last=False)[0]()
