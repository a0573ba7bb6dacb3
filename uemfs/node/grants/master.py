"""The address and port at which a job's first member can listen for the others."""

import socket
import time
from contextlib import suppress
from weakref import WeakValueDictionary

from uemfs.node.grants.grant import Grant

_TRIES = 8
_FRESH_S = 0.5  # for so long a port that was free is taken to be free still
_MOST_AT_ONCE = 32


class MasterPorts:
    def __init__(self) -> None:
        self.host = "127.0.0.1"  # by which other nodes reach this one
        self._given: WeakValueDictionary[int, Grant] = WeakValueDictionary()
        self._found: list[int] = []
        self._found_at, self._at_once = 0.0, 1

    def of(self, grant: Grant) -> str:
        """HOST:PORT, the same at each call. Empty if there is no free port.

        A program may take seconds to bind its port, so none goes to two jobs at a time.
        """
        for _ in range(0 if grant.master else _TRIES):
            with suppress(OSError):
                port = self._free_port()
                if (other := self._given.get(port)) is None or other.freed:
                    self._given[port], grant.master = grant, f"{self.host}:{port}"
                    break
        return grant.master

    def _free_port(self) -> int:
        """In a burst of jobs it looks for several at once, which costs far less for each."""
        now = time.monotonic()
        is_fresh = now - self._found_at < _FRESH_S
        if not (is_fresh and self._found):
            self._at_once = min(2 * self._at_once, _MOST_AT_ONCE) if is_fresh else 1
            self._found, self._found_at = [self._probe() for _ in range(self._at_once)], now
        return self._found.pop()

    def _probe(self) -> int:
        """Linux gives odd ports to `bind` and even ones to `connect`, so it should stay free."""
        probe = socket.SocketType(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])
        finally:
            probe.close()
