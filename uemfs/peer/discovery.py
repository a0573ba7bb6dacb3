"""Finding a cluster's registries by Zeroconf. An announcement says where to knock, no more.

Every daemon announces itself, and keeps what it hears of registries. A multicast answer may be
held back for over a second, so a newcomer also sends a one-shot query (RFC 6762, section 5.1),
which is answered at once and to it alone.
"""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING, Literal, NamedTuple

from uemfs.model.names import server_name
from uemfs.peer.network import interface_addresses, nearest_first

if TYPE_CHECKING:  # zeroconf is slow to import, and a daemon without a network never needs it
    from zeroconf import DNSIncoming, DNSRecord, RecordUpdate, ServiceInfo, Zeroconf
    from zeroconf.asyncio import AsyncZeroconf

SERVICE_TYPES = {"node": "_uem-node._tcp.local.", "registry": "_uem-registry._tcp.local."}

# A registry repeats itself for those who were cut off when it started. They could ask instead,
# but registries are few and nodes are many.
REPEAT_S = 10
MAX_ADDRESSES = 16
MAX_REGISTRIES = 4096

_FORMAT = "1"
_TTL_S = 120
_ASK_AGAIN_S = 1.0
_STRAGGLERS_S = 0.1  # how long a client listens after the first answer
_MDNS_GROUP = ("224.0.0.251", 5353)
_MAX_PACKET_BYTES = 9000
_TYPE_PTR, _CLASS_IN_UNICAST = 12, 0x8001
_IP_MULTICAST_ALL = 49  # <linux/in.h>
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-f:.]+\]):\d{1,5}", re.ASCII)

_log = logging.getLogger(__name__)


class Announcement(NamedTuple):
    name: str
    kind: Literal["node", "registry"]
    cluster: str
    level: int
    addresses: tuple[str, ...]  # HOST:PORT


class Discovery:
    """One daemon's announcement, and its list of the cluster's registries."""

    def __init__(self, interfaces: Sequence[str] | None) -> None:
        self._interfaces = interfaces
        self._heard: dict[str, Announcement] = {}  # by instance name, the newest last
        self._zeroconf: AsyncZeroconf | None = None
        self._tasks: list[asyncio.Future[None]] = []

    async def start(self, me: Announcement, on_change: Callable[[], None]) -> None:
        from zeroconf import RecordUpdateListener
        from zeroconf.asyncio import AsyncZeroconf

        def hear(records: list[RecordUpdate], now_ms: float) -> None:
            if sum(self._note(update.new, me, now_ms) for update in records):
                asyncio.get_running_loop().call_soon(on_change)

        class Listener(RecordUpdateListener):
            def async_update_records(
                self, zc: Zeroconf, now: float, records: list[RecordUpdate]
            ) -> None:
                hear(records, now)

        ips = interface_addresses(self._interfaces)
        try:
            self._zeroconf = AsyncZeroconf(ips)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot start Zeroconf: {error.strerror};"
                " set `zeroconf = false` and give `parent` an address",
            ) from None
        zeroconf = self._zeroconf.zeroconf
        zeroconf.async_add_listener(Listener(), None)
        await zeroconf.async_wait_for_start()
        _confine(zeroconf, ips)
        service = _service(me, ips)
        # The instance name is random, so the second that probing for a clash takes is saved.
        announcing = await zeroconf.async_register_service(service, cooperating_responders=True)
        work = [announcing, _ask(zeroconf, ips)]
        if me.kind == "registry":
            work.append(_repeat(zeroconf, service))
        self._tasks = [asyncio.ensure_future(task) for task in work]

    def registries(self) -> list[Announcement]:
        """The other registries of this cluster. One that was killed stays for two minutes."""
        return sorted({registry.name: registry for registry in self._heard.values()}.values())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._zeroconf:
            # One goodbye, without the pauses that the library puts between its three.
            if goodbye := self._zeroconf.zeroconf.generate_unregister_all_services():
                self._zeroconf.zeroconf.async_send(goodbye)
            await self._zeroconf.async_close()
            self._zeroconf = None

    def _note(self, record: DNSRecord, me: Announcement, now_ms: float) -> bool:
        """Whether the record was news."""
        if record.key in self._heard and not record.is_expired(now_ms):
            return False
        registry = _registry_in(record, me.cluster)
        if registry is None or (me.kind, me.name) == (registry.kind, registry.name):
            return False
        if record.is_expired(now_ms):
            return self._heard.pop(record.key, None) is not None
        if len(self._heard) >= MAX_REGISTRIES:
            del self._heard[next(iter(self._heard))]
        self._heard[record.key] = registry
        return True


def find_registries(
    cluster: str, timeout_s: float, interfaces: Sequence[str] | None = None
) -> list[Announcement]:
    """The cluster's registries, the highest first. Blocks until some answer or time is up."""
    found: set[Announcement] = set()
    deadline, next_question = time.monotonic() + timeout_s, 0.0
    with _query_sockets(interface_addresses(interfaces)) as sockets:
        while (now := time.monotonic()) < deadline:
            if now >= next_question:
                _send_question(sockets)
                next_question = now + _ASK_AGAIN_S
            for sock in select.select(sockets, [], [], min(deadline, next_question) - now)[0]:
                heard = (_registry_in(record, cluster) for record in _receive(sock).answers())
                found.update(filter(None, heard))
            if found:
                deadline = min(deadline, time.monotonic() + _STRAGGLERS_S)
    return sorted(found, key=lambda registry: (-registry.level, registry.name))


def _service(me: Announcement, ips: list[str]) -> ServiceInfo:
    from zeroconf import ServiceInfo

    kind, token = SERVICE_TYPES[me.kind], secrets.token_hex(4)
    text = {"txtvers": _FORMAT, "name": me.name, "cluster": me.cluster, "level": str(me.level)}
    text |= {f"addr{i}": address for i, address in enumerate(me.addresses[:MAX_ADDRESSES])}
    return ServiceInfo(
        kind,
        f"{me.name[:48].replace('.', '-')}-{token}.{kind}",
        port=int(me.addresses[0].rpartition(":")[2]) if me.addresses else 0,
        properties=text,
        server=f"uem-{token}.local.",
        parsed_addresses=[ip for ip in ips if not ip_address(ip).is_loopback] or ips,
        other_ttl=_TTL_S,
    )


def _registry_in(record: DNSRecord, cluster: str) -> Announcement | None:
    """What the record announces, if that is a registry of the cluster. Anyone may have sent it."""
    from zeroconf import DNSText, ServiceInfo

    kind = SERVICE_TYPES["registry"]
    if not isinstance(record, DNSText) or not record.key.endswith(f".{kind}"):
        return None
    text = ServiceInfo(kind, f"any.{kind}", properties=record.text).decoded_properties
    if (text.get("txtvers"), text.get("cluster")) != (_FORMAT, cluster):
        return None
    given = (text.get(f"addr{i}") or "" for i in range(MAX_ADDRESSES))
    addresses = nearest_first([address for address in given if _ADDRESS.fullmatch(address)])
    try:
        name, level = server_name(text.get("name") or ""), int(text.get("level") or "")
    except ValueError:
        return None
    return Announcement(name, "registry", cluster, level, addresses) if addresses else None


def _confine(zeroconf: Zeroconf, ips: list[str]) -> None:
    """The library listens on every interface, and would answer a question from any."""
    for reader in zeroconf.engine.readers:
        with suppress(OSError):  # before Linux 5.7 only root may bind to a device
            reader.sock.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)
            if all(ip_address(ip).is_loopback for ip in ips):
                reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


async def _ask(zeroconf: Zeroconf, ips: list[str]) -> None:
    def take_answer(sock: socket.socket) -> None:
        zeroconf.record_manager.async_updates_from_response(_receive(sock))

    loop = asyncio.get_running_loop()
    with _query_sockets(ips) as sockets, ExitStack() as readers:
        for sock in sockets:
            loop.add_reader(sock, take_answer, sock)
            readers.callback(loop.remove_reader, sock)
        _send_question(sockets)
        await asyncio.sleep(REPEAT_S)


async def _repeat(zeroconf: Zeroconf, service: ServiceInfo) -> None:
    while True:
        await asyncio.sleep(REPEAT_S)
        zeroconf.async_send(zeroconf.generate_service_broadcast(service, None))


@contextmanager
def _query_sockets(ips: list[str]) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in ips]
        for sock, ip in zip(sockets, ips, strict=True):
            sock.setblocking(False)
            sock.bind((ip, 0))
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(ip))
        yield sockets


def _send_question(sockets: list[socket.socket]) -> None:
    from zeroconf import DNSOutgoing, DNSQuestion

    # Responders drop a repeated packet, unless it asks for an answer by unicast.
    question = DNSOutgoing(flags=0)
    question.add_question(DNSQuestion(SERVICE_TYPES["registry"], _TYPE_PTR, _CLASS_IN_UNICAST))
    for sock in sockets:
        try:
            sock.sendto(question.packets()[0], _MDNS_GROUP)
        except OSError as error:  # an interface may be down while the others serve
            _log.debug("cannot ask on %s: %s", sock.getsockname()[0], error.strerror)


def _receive(sock: socket.socket) -> DNSIncoming:
    from zeroconf import DNSIncoming

    try:
        return DNSIncoming(sock.recv(_MAX_PACKET_BYTES))
    except BlockingIOError:  # a packet with a bad checksum wakes us, and is then dropped
        return DNSIncoming(b"")
