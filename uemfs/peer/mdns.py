"""Announcing a service and hearing the TXT records of others, on the zeroconf library.

A multicast answer may be held back for over a second, so a newcomer sends a one-shot query
(RFC 6762, section 5.1), which is answered at once and to it alone.
"""

import asyncio
import logging
import secrets
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address

from zeroconf import (  # type: ignore[attr-defined]  # its __all__ omits the DNS classes
    DNSIncoming,
    DNSOutgoing,
    DNSQuestion,
    DNSRecord,
    DNSText,
    RecordUpdate,
    RecordUpdateListener,
    ServiceInfo,
    Zeroconf,
)
from zeroconf.asyncio import AsyncZeroconf

Text = Mapping[str, str | None]

TTL_S = 120

_ANSWERS_S = 10  # how long a question's socket stays open
_ASK_AGAIN_S = 1.0
_GROUP = ("224.0.0.251", 5353)
_MAX_PACKET_BYTES = 9000
_TYPE_PTR, _CLASS_IN_UNICAST = 12, 0x8001
_IP_MULTICAST_ALL = 49  # <linux/in.h>

_log = logging.getLogger(__name__)


class MdnsService(RecordUpdateListener):
    """Calls `hear(instance, text)` for services of one type; the text is None once it has gone."""

    def __init__(self, ips: list[str], wanted: str, hear: Callable[[str, Text | None], None]):
        self._ips, self._wanted, self._hear = ips, wanted, hear
        self._owner = AsyncZeroconf(ips)
        self._zeroconf = self._owner.zeroconf
        self._tasks: list[asyncio.Future[None]] = []

    async def start(
        self, kind: str, name: str, port: int, text: dict[str, str], repeat_s: float | None
    ) -> None:
        self._zeroconf.async_add_listener(self, None)
        await self._zeroconf.async_wait_for_start()
        self._confine()
        # A random name cannot clash, so the second that probing takes is saved.
        token = secrets.token_hex(4)
        service = ServiceInfo(
            kind,
            f"{name[:48].replace('.', '-')}-{token}.{kind}",
            port=port,
            properties=text,
            server=f"uem-{token}.local.",
            parsed_addresses=[ip for ip in self._ips if not _is_loopback(ip)] or self._ips,
            other_ttl=TTL_S,
        )
        first = await self._zeroconf.async_register_service(service, cooperating_responders=True)
        self._tasks = [asyncio.ensure_future(first), asyncio.create_task(self._ask())]
        if repeat_s:
            self._tasks.append(asyncio.create_task(self._repeat(service, repeat_s)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._zeroconf.async_remove_listener(self)
        # One goodbye, without the pauses that the library puts between its three.
        if goodbye := self._zeroconf.generate_unregister_all_services():
            self._zeroconf.async_send(goodbye)
        await self._owner.async_close()

    def async_update_records(self, zc: Zeroconf, now: float, records: list[RecordUpdate]) -> None:
        for record in (update.new for update in records):
            if (text := _text_of(record, self._wanted)) is not None:
                self._hear(record.key, None if record.is_expired(now) else text)

    def _confine(self) -> None:
        """The library listens on every interface, and would answer a question from any."""
        for reader in self._zeroconf.engine.readers:
            with suppress(OSError):  # before Linux 5.7 only root may bind to a device
                reader.sock.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)
                if all(map(_is_loopback, self._ips)):
                    reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")

    async def _ask(self) -> None:
        def take_answer(sock: socket.socket) -> None:
            self._zeroconf.record_manager.async_updates_from_response(_receive(sock))

        loop = asyncio.get_running_loop()
        with _query_sockets(self._ips) as sockets, ExitStack() as readers:
            for sock in sockets:
                loop.add_reader(sock, take_answer, sock)
                readers.callback(loop.remove_reader, sock)
            _send_question(sockets, self._wanted)
            await asyncio.sleep(_ANSWERS_S)

    async def _repeat(self, service: ServiceInfo, period_s: float) -> None:
        while True:
            await asyncio.sleep(period_s)
            self._zeroconf.async_send(self._zeroconf.generate_service_broadcast(service, None))


def ask(ips: list[str], wanted: str, deadline: Callable[[], float]) -> Iterator[Text]:
    """Block, yielding answers, until the monotonic time that `deadline` gives, which may move."""
    next_question = 0.0
    with _query_sockets(ips) as sockets:
        while (now := time.monotonic()) < deadline():
            if now >= next_question:
                _send_question(sockets, wanted)
                next_question = now + _ASK_AGAIN_S
            for sock in select.select(sockets, [], [], min(deadline(), next_question) - now)[0]:
                texts = (_text_of(record, wanted) for record in _receive(sock).answers())
                yield from filter(None, texts)


def _text_of(record: DNSRecord, kind: str) -> Text | None:
    if isinstance(record, DNSText) and record.key.endswith(f".{kind}"):
        return ServiceInfo(kind, f"any.{kind}", properties=record.text).decoded_properties
    return None


def _is_loopback(ip: str) -> bool:
    return ip_address(ip).is_loopback


@contextmanager
def _query_sockets(ips: list[str]) -> Iterator[list[socket.socket]]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in ips]
        for sock, ip in zip(sockets, ips, strict=True):
            sock.setblocking(False)
            sock.bind((ip, 0))
            sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(ip))
        yield sockets


def _send_question(sockets: list[socket.socket], kind: str) -> None:
    # Responders drop a repeated packet, unless it asks for an answer by unicast.
    question = DNSOutgoing(flags=0)
    question.add_question(DNSQuestion(kind, _TYPE_PTR, _CLASS_IN_UNICAST))
    for sock in sockets:
        try:
            sock.sendto(question.packets()[0], _GROUP)
        except OSError as error:  # an interface may be down while the others serve
            _log.debug("cannot ask on %s: %s", sock.getsockname()[0], error.strerror)


def _receive(sock: socket.socket) -> DNSIncoming:
    try:
        return DNSIncoming(sock.recv(_MAX_PACKET_BYTES))
    except BlockingIOError:  # a packet with a bad checksum wakes us, and is then dropped
        return DNSIncoming(b"")
