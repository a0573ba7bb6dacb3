"""This host's addresses."""

import errno
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface

import ifaddr

_ASSUMED_PREFIX_BITS = {4: 24, 6: 64}


def reachable_addresses(listen_host: str, port: int) -> tuple[str, ...]:
    """Where others can reach a server that listens on that host and port, as HOST:PORT."""
    version = {"": 4, "0.0.0.0": 4, "::": 6}.get(listen_host)
    if version is None:
        return (_join(listen_host, port),)
    # An IPv6 link-local address means nothing without the name of the caller's own interface.
    own = [
        address.ip
        for _, address in _own_addresses()
        if address.version == version and not (version == 6 and address.is_link_local)
    ]
    outward = [ip for ip in own if not ip.is_loopback]
    return tuple(_join(str(ip), port) for ip in outward or own)


def subnet_of(ip: str) -> str:
    """The network that holds `ip`: one that this host is on, or else the usual size."""
    address = ip_address(ip)
    assumed = ip_interface((ip, _ASSUMED_PREFIX_BITS[address.version])).network
    networks = (own.network for _, own in _own_addresses())
    return str(next((network for network in networks if address in network), assumed))


def nearest_first(addresses: Sequence[str]) -> tuple[str, ...]:
    """The HOST:PORTs on this host's own networks first, as they need no route."""
    try:
        own = [address for _, address in _own_addresses()]
    except OSError:  # such as too many open files; any order will do
        return tuple(addresses)

    def distance(address: str) -> int:
        try:
            ip = ip_address(address.rpartition(":")[0].strip("[]"))
        except ValueError:
            return 1
        # Hosts that run containers often share a bridge's address, so ours proves little.
        if any(ip == mine.ip for mine in own):
            return 2
        return 0 if any(ip in mine.network for mine in own) else 1

    return tuple(sorted(addresses, key=distance))


def host_towards(own: Sequence[str], theirs: Sequence[str]) -> str:
    """The host of our HOST:PORT that shares a network with one of theirs, or else of our first."""

    def hosts(addresses: Sequence[str]) -> list[str]:
        return [address.rpartition(":")[0].strip("[]") for address in addresses]

    ours, others = hosts(own), []
    for host in set(hosts(theirs)).difference(ours) if len(ours) > 1 else ():
        with suppress(ValueError):  # it is a name
            others.append(ip_address(host))
    with suppress(OSError):
        for _, address in _own_addresses() if others else ():
            if str(address.ip) in ours and any(it in address.network for it in others):
                return str(address.ip)
    return ours[0] if ours else "127.0.0.1"


def interface_addresses(interfaces: Sequence[str] | None) -> list[str]:
    """The IPv4 addresses of the interfaces, each given by name or address. None is all."""
    own = [(name, str(address.ip)) for name, address in _own_addresses() if address.version == 4]
    for wanted in interfaces or ():
        if not any(wanted in pair for pair in own):
            choices = ", ".join(f"{name} ({ip})" for name, ip in own) or "none"
            raise OSError(
                errno.ENODEV,
                f"{wanted!r} is not an interface with an IPv4 address; this host has {choices}",
            )
    return [ip for name, ip in own if interfaces is None or {name, ip} & set(interfaces)]


def _own_addresses() -> list[tuple[str, IPv4Interface | IPv6Interface]]:
    return [
        (adapter.name, ip_interface((_ip_text(ip), ip.network_prefix)))
        for adapter in ifaddr.get_adapters()
        for ip in adapter.ips
    ]


def _ip_text(ip: ifaddr.IP) -> str:
    return ip.ip if isinstance(ip.ip, str) else ip.ip[0]


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
