"""Limiting how many task lists have their databases open, since each takes two descriptors."""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

IDLE_S = 1.0
MAX_OPEN_IDLE = 8  # of lists that do not run
MAX_CLOSING = 8

_SHARE_OF_DESCRIPTORS = 8  # one running list may be open for each so many

Close = Callable[[], None]


class Connections:
    """Closes the databases that were used longest ago. Each opens itself again when it is used."""

    def __init__(self) -> None:
        self._running: OrderedDict[Close, None] = OrderedDict()
        self._idle: OrderedDict[Close, None] = OrderedDict()
        self._max_running = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS
        self._timer: asyncio.TimerHandle | None = None
        self._threads = ThreadPoolExecutor(MAX_CLOSING, "task-lists")
        self._closing: set[Future[None]] = set()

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

    def close_apart(self, close: Close) -> Future[None]:
        """In a thread. It waits, for an earlier one, only if the disk cannot keep up."""
        self._closing = {it for it in self._closing if not it.done()}
        if len(self._closing) >= MAX_CLOSING:
            self._closing = wait(self._closing, return_when=FIRST_COMPLETED).not_done
        self._closing.add(closing := self._threads.submit(close))
        return closing

    def _close_idle(self) -> None:
        self._timer = None
        while self._idle:
            self._idle.popitem()[0]()


def _admit(opened: OrderedDict[Close, None], close: Close, limit: int) -> None:
    opened[close] = None
    if len(opened) > limit:
        opened.popitem(last=False)[0]()
