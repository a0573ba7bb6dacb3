"""Real registries on three levels, with SIMULATED nodes beneath them, all on this machine.

    with SimulatedCluster(nodes=1000) as cluster:
        cluster.populate()
        cluster.connect().ls("nodes")

Each rack's nodes live in one process of their own.
"""

import asyncio
import gc
import multiprocessing
import os
import pwd
import random
import shutil
import ssl
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import uvloop

import uemfs
from harness.simulated_node import SimulatedNode
from uemfs.client.text import parse_infos
from uemfs.daemon.garbage import THRESHOLDS
from uemfs.daemon.local import processes
from uemfs.daemon.local.cluster import LocalCluster
from uemfs.daemon.local.directory import ClusterDirectory
from uemfs.daemon.local.plan import ROOT, registry
from uemfs.ninep import client
from uemfs.node.service import LOAD_INTERVAL_S
from uemfs.peer.authority import Authority, holder
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.identity import EVERYONE, Identity
from uemfs.peer.link import TICK_S, DialledLink

SITES = 4
RACK_NODES = 250
GPU_EVERY = 10  # one node in so many has GPUs
BUSY_EVERY = 10  # and one in so many has a new load to tell of each time that it looks
JOINS_AT_ONCE = 2  # in each rack
JOIN_S = 600


class NodePlace(NamedTuple):
    """Where a simulated node is."""

    number: int
    site: str
    rack: str

    @property
    def name(self) -> str:
        return f"n{self.number}"


class SimulatedCluster:
    def __init__(self, nodes: int) -> None:
        racks = max(SITES, -(-nodes // RACK_NODES))
        in_rack = (number * racks // nodes for number in range(nodes))
        self.places = [
            NodePlace(number, f"site{rack % SITES}", f"rack{rack}")
            for number, rack in enumerate(in_rack)
        ]
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])
        self._drops = self._context.Value("i", 0)
        self._racks: list[multiprocessing.Process] = []

    def __enter__(self) -> Self:
        sites = {place.rack: place.site for place in self.places}
        daemons = [
            registry(ROOT, level=3),
            *(registry(site, level=2, parent=ROOT) for site in sorted(set(sites.values()))),
            *(registry(rack, level=1, parent=site) for rack, site in sites.items()),
        ]
        with ExitStack() as stack:
            self.directory = ClusterDirectory(tempfile.mkdtemp(prefix="uem-", dir="/tmp"))
            stack.callback(shutil.rmtree, self.directory.path, ignore_errors=True)
            # In memory, since an authority waits for the disk twice for each certificate.
            certs = stack.enter_context(tempfile.TemporaryDirectory(prefix="uem-", dir="/dev/shm"))
            (self.directory.path / "certs").symlink_to(certs)
            cluster = LocalCluster(self.directory)
            cluster.start(daemons, None)
            stack.callback(cluster.stop)
            stack.callback(self._end_racks)
            self.registries = {it.name: it.process for it in processes.daemons_in(self.directory)}
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @property
    def drops(self) -> int:
        """How often a node has lost its link, and so has seemed dead."""
        return self._drops.value

    def connect(self, server: str = ROOT) -> uemfs.Cluster:
        return uemfs.connect(str(self.directory.socket(server)))

    def rack_processes(self) -> list[psutil.Process]:
        return [psutil.Process(rack.pid) for rack in self._racks]

    def populate(self) -> None:
        """Start the nodes, and return when the root shows all as up."""
        with self.connect() as api:
            addresses = {it["name"]: it["addr"] for it in _registries(api)}
            for rack in {place.rack for place in self.places}:
                places = [place for place in self.places if place.rack == rack]
                arguments = places, addresses[rack], self.directory.path / "certs", self._drops
                self._racks.append(
                    self._context.Process(target=_run_rack, args=arguments, daemon=True)
                )
                self._racks[-1].start()
            deadline = time.monotonic() + JOIN_S
            while (up := len(matches(api, "state=up/kind=node"))) < len(self.places):
                if time.monotonic() > deadline or not all(it.is_alive() for it in self._racks):
                    raise RuntimeError(f"only {up} of {len(self.places)} nodes have joined")
                time.sleep(1)

    def _end_racks(self) -> None:
        for rack in self._racks:
            rack.kill()
            rack.join()


def matches(api: uemfs.Cluster, terms: str) -> list[str]:
    """The simulated nodes in a query's directory."""
    try:
        return [name for name in api.ls(f"proc/query/{terms}") if name[1:].isdigit()]
    except FileNotFoundError:
        return []


def _registries(api: uemfs.Cluster) -> list[dict[str, str]]:
    return parse_infos(api.read("proc/query/kind=registry/info"))


def _info(place: NodePlace) -> dict[str, str]:
    """The keys of a real node's `info`, and a few tags of an admin's."""
    number, subnet = place.number, f"10.{place.number // 256}.0"
    return {
        "kind": "node",
        "name": place.name,
        "state": "up",
        "pid": str(1000 + number),
        "config": "/etc/uemfs/node.toml",
        "booted": f"{time.time() - number:.0f}",
        "addr": f"{subnet}.{number % 256}:7564",
        "subnet": f"{subnet}.0-24",
        "parent": place.rack,
        "rack": place.rack,
        "site": place.site,
        "os": "linux",
        "arch": "x86_64",
        "x86": "",
        "kernel": "6.1.0-18-amd64",
        "cpus": "64",
        "mem": str((256 << 30) - 4096 * number),
        "load": "0.00",
        "gpus": "0" if number % GPU_EVERY else "4",
        "simulated": "",
        "serial": f"s{number:08x}",
    }


def _run_rack(places: list[NodePlace], address: str, certs: Path, drops: Synchronized) -> None:
    os.setsid()  # as each daemon has: Linux shares the CPUs out by session
    gc.freeze()
    gc.set_threshold(*THRESHOLDS)
    uvloop.run(_RackProcess(address, Authority(certs), drops).run(places))


class _RackProcess:
    def __init__(self, address: str, authority: Authority, drops: Synchronized) -> None:
        self._address, self._authority, self._drops = address, authority, drops
        self._users = EVERYONE, pwd.getpwuid(os.geteuid()).pw_name
        self._joining = asyncio.Semaphore(JOINS_AT_ONCE)
        self._links: set[DialledLink] = set()
        self._tasks = TaskSet()

    async def run(self, places: list[NodePlace]) -> None:
        for place in places:
            self._tasks.start(self._live(place))
        while multiprocessing.parent_process().is_alive():
            await asyncio.sleep(TICK_S)
            for link in list(self._links):
                link.tick()

    async def _live(self, place: NodePlace) -> None:
        node, context = SimulatedNode(_info(place), self._users, self._tasks), None
        while True:
            try:
                async with self._joining:
                    context = context or self._certify(place.name)
                    connection = await client.connect(self._address, context)
                    link = await DialledLink.over(connection, Identity(place.rack, "registry", ()))
                    self._links.add(link)
                    link.on_close.append(lambda link=link: self._links.remove(link))
                    await node.join(link)
                if place.number % BUSY_EVERY == 1:
                    await _vary_load(node, link)
                await connection.closed.wait()
            except OSError:
                await asyncio.sleep(1)
            with self._drops.get_lock():
                self._drops.value += 1

    def _certify(self, name: str) -> ssl.SSLContext:
        path = self._authority.issue(holder("node", name, self._users))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_cert_chain(path)
        context.load_verify_locations(self._authority.path)
        return context


async def _vary_load(node: SimulatedNode, link: DialledLink) -> None:
    await asyncio.sleep(random.uniform(0, LOAD_INTERVAL_S))
    while not link.closed:
        node.show({"load": f"{random.uniform(0, 64):.2f}"})
        await asyncio.sleep(LOAD_INTERVAL_S)
