"""The address and port at which a job's first member can listen for the others."""

import socket
from contextlib import suppress
from weakref import WeakValueDictionary

from uemfs.node.grants.grant import Grant

_TRIES = 8


class MasterPorts:
    def __init__(self) -> None:
        self.host = "127.0.0.1"  # by which other nodes reach this one
        self._given: WeakValueDictionary[int, Grant] = WeakValueDictionary()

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
        """Linux gives odd ports to `bind` and even ones to `connect`, so it should stay free."""
        probe = socket.SocketType(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        try:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])
        finally:
            probe.close()
