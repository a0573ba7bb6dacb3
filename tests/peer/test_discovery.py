import asyncio
import errno
import json
import secrets
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from zeroconf import DNSQuestionType
from zeroconf.asyncio import AsyncServiceBrowser, AsyncZeroconf

from harness.namespaces import Network
from harness.waiting import eventually
from uemfs.peer.discovery import SERVICE_TYPES, Announcement, Discovery, find_registries
from uemfs.peer.mdns import MdnsService
from uemfs.peer.network import interface_addresses, reachable_addresses, subnet_of

LOOPBACK = ["127.0.0.1"]

# Announces itself, and prints the addresses of the registries that it knows when they change.
DAEMON = """
import asyncio, json, sys
from uemfs.peer import discovery, network

async def main(kind, cluster, port, *interfaces):
    def show():
        print(json.dumps([a for r in found.registries() for a in r.addresses]), flush=True)

    discovery.REPEAT_S = 1
    found = discovery.Discovery(interfaces or None)
    addresses = network.reachable_addresses("127.0.0.1" if interfaces else "0.0.0.0", int(port))
    await found.start(discovery.Announcement(kind, kind, cluster, 1, addresses), show)
    print("started", file=sys.stderr, flush=True)
    await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


class Loopback(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.cluster = secrets.token_hex(6)
        self.changed = asyncio.Event()

    async def start(self, name, kind, port=1, cluster=None, level=1):
        me = Announcement(name, kind, cluster or self.cluster, level, (f"127.0.0.1:{port}",))
        discovery = Discovery(LOOPBACK)
        self.push_async_callback(discovery.close)
        await discovery.start(me, self.changed.set)
        return discovery

    async def until(self, discovery, *wanted):
        async with asyncio.timeout(30):
            while [f"{r.name} {r.addresses[0]}" for r in discovery.registries()] != list(wanted):
                self.changed.clear()
                await self.changed.wait()


def on_loopback(test):
    async def run():
        async with Loopback() as loopback:
            await test(loopback)

    return lambda: asyncio.run(run())


@on_loopback
async def test_registries_are_found_whoever_starts_first_and_missed_when_they_leave(loopback):
    early = await loopback.start("early", "registry", 1)
    node = await loopback.start("n1", "node", 2)
    late = await loopback.start("late.example", "registry", 3)
    await loopback.until(node, "early 127.0.0.1:1", "late.example 127.0.0.1:3")
    await loopback.until(late, "early 127.0.0.1:1")
    await early.close()
    await loopback.until(node, "late.example 127.0.0.1:3")


@on_loopback
async def test_other_clusters_and_malformed_announcements_are_ignored(loopback):
    node = await loopback.start("n1", "node")
    await loopback.start("root", "registry", 7, cluster=secrets.token_hex(6))
    good = {"txtvers": "1", "name": "x", "cluster": loopback.cluster, "level": "1", "addr0": "a:1"}
    for flaw in ({"txtvers": "2"}, {"name": "../x"}, {"level": "top"}, {"addr0": "/a/socket:1"}):
        station = MdnsService(LOOPBACK, SERVICE_TYPES["registry"], lambda *_: None)
        loopback.push_async_callback(station.close)
        await station.start(SERVICE_TYPES["registry"], "x", 1, good | flaw, None)
    await loopback.start("root", "registry", 8)
    await loopback.until(node, "root 127.0.0.1:8")


@on_loopback
async def test_a_killed_registry_is_superseded_by_its_restart(loopback):
    node = await loopback.start("n1", "node")
    argv = [sys.executable, "-c", DAEMON, "registry", loopback.cluster, "5", "lo"]
    with subprocess.Popen(argv) as killed:
        try:
            await loopback.until(node, "registry 127.0.0.1:5")
        finally:
            killed.kill()
    await loopback.start("registry", "registry", 6)
    await loopback.until(node, "registry 127.0.0.1:6")


@on_loopback
async def test_a_client_finds_the_highest_registry_first(loopback):
    def find():
        return [r.name for r in find_registries(loopback.cluster, 0.3, LOOPBACK)]

    assert await asyncio.to_thread(find) == []
    await loopback.start("rack1", "registry")
    await loopback.start("top", "registry", level=2)
    await asyncio.to_thread(eventually, find, lambda names: names == ["top", "rack1"])


@on_loopback
async def test_an_ordinary_browser_sees_a_node(loopback):
    def note(name, **_):
        if name.startswith(loopback.cluster):
            names.put_nowait(name)

    names = asyncio.Queue()
    await loopback.start(loopback.cluster, "node", 4321)
    async with AsyncZeroconf(LOOPBACK) as other, asyncio.timeout(30):
        kind, multicast = SERVICE_TYPES["node"], DNSQuestionType.QM
        async with AsyncServiceBrowser(other.zeroconf, kind, [note], question_type=multicast):
            service = await other.async_get_service_info(kind, await names.get(), 20000, multicast)
    assert (service.parsed_addresses(), service.port) == (LOOPBACK, 4321)


def start(host, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    daemon = host.popen([sys.executable, "-c", DAEMON, *arguments], **pipes)
    assert daemon.stderr.readline() == "started\n"
    return daemon


def count_found(host, cluster):
    code = f"import uemfs.peer.discovery as d; print(len(d.find_registries({cluster!r}, 1)))"
    return int(host.run([sys.executable, "-c", code], stdout=subprocess.PIPE).stdout)


def test_hosts_find_each_other_once_a_partition_heals():
    with Network() as network:
        a, b = network.add_host(), network.add_host()
        b.partition()
        start(a, "registry", "c", "5")
        node = start(b, "node", "c", "6")
        assert count_found(b, "c") == 0
        b.heal()
        assert json.loads(node.stdout.readline()) == [f"{a.ip}:5"]
        assert count_found(b, "c") == 1


def test_a_daemon_on_loopback_is_unseen_from_outside():
    """Even beside one that has joined the multicast group on the outer interface."""
    with Network() as network:
        a, b = network.add_host(), network.add_host()
        start(a, "registry", "open", "5")
        outside = start(b, "node", "private", "6")
        start(a, "registry", "private", "7", "127.0.0.1")
        assert count_found(b, "open") == 1
        assert count_found(b, "private") == 0
        assert count_found(a, "private") == 1
        outside.kill()
        assert outside.stdout.read() == ""


def test_addresses():
    assert interface_addresses(["lo"]) == interface_addresses(LOOPBACK) == LOOPBACK
    assert reachable_addresses("::1", 7) == ("[::1]:7",)
    assert subnet_of("127.0.0.1") == "127.0.0.0/8"
    assert subnet_of("2001:db8::1") == "2001:db8::/64"
    with pytest.raises(OSError, match=r"'nic9'.*lo \(127\.0\.0\.1\)") as caught:
        interface_addresses(["nic9"])
    assert caught.value.errno == errno.ENODEV
