"""What the providers that have a fixed list of hosts share."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from uemfs.model.names import server_name
from uemfs.registry.providers.interface import Declined, Need, Offer, Provider, expected, unmet


class OnHosts(Provider):
    """One node on each host, named after it."""

    def use(self, hosts: Sequence[str]) -> None:
        """Raises ValueError."""
        named: dict[str, str] = {}
        for host in hosts:
            if (other := named.setdefault(node_name(host), host)) != host:
                raise ValueError(f"{other} and {host} would both be the node {node_name(host)}")
        self.hosts = hosts
        self.most_nodes = min(self.settings.nodes or len(hosts), len(hosts))

    def offer(self, need: Need) -> Offer:
        offer = super().offer(need)
        offers = [replace(offer, host=host) for host in self.hosts if host not in need.taken]
        for each in offers:
            if not unmet(need.query, expected(self.settings, each, node_name(each.host))):
                return each
        if not offers:
            raise Declined("all its hosts are in use, or rest after a failure")
        return offers[0]  # the registry will say what is wrong with it


def node_name(host: str) -> str:
    """Raises ValueError."""
    name = host.rpartition("@")[2]
    is_address = ":" in name or re.fullmatch(r"[\d.]+", name)
    return server_name(re.sub("[.:]", "-", name).strip("-") if is_address else name.split(".")[0])
