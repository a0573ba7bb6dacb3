"""A cluster that shares no files with its caller, who is on a host with no daemon."""

import os
from pathlib import Path

from harness.hosted_cluster import HostedCluster
from harness.namespaces import Host
from uemfs.client.text import parse_info
from uemfs.peer.authority import Authority, holder

_HIDE = 'mount -t tmpfs -o mode=755 hidden "$0" && exec "$@"'


class UnsharedCluster(HostedCluster):
    """To each daemon and its jobs, `private` is an empty directory of their own.

    Programs on `caller` reach the root over TLS, given `caller_environment`.
    """

    def __init__(self, nodes: int, cpus: int = 1, settings: dict[str, str] | None = None) -> None:
        super().__init__(nodes, cpus, 0, settings or {})

    @property
    def private(self) -> Path:
        return self.dir / ".private"

    def up(self) -> None:
        self.private.mkdir(exist_ok=True)
        super().up()
        self.caller = self._network.add_host()
        self._certificate = Authority(self.dir / "certs").issue(holder("user", "root"))

    @property
    def caller_environment(self) -> dict[str, str]:
        with self.connect() as api:  # the port changes at a restart
            address = parse_info(api.read("info"))["addr"]
        return self.environment | {"UEM_ADDR": address, "UEM_CERT": str(self._certificate)}

    def _on_host(self, name: str, argv: list[str]) -> list[str]:
        hide = ["unshare", "--mount", "sh", "-c", _HIDE, os.fspath(self.private)]
        return super()._on_host(name, [*hide, *argv])


def bytes_sent(host: Host) -> int:
    """By the kernel's count on its interface, with every header."""
    for line in Path(f"/proc/{host.pid}/net/dev").read_text().splitlines():
        name, _, counts = line.partition(":")
        if name.strip() == host.interface:
            return int(counts.split()[8])
    raise LookupError(host.interface)
