"""A daemon: the parts that make a node or a registry, started in order and stopped in reverse."""

import asyncio
import logging
import os
import resource
import signal
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from functools import partial
from importlib.metadata import version

import uvloop

from uemfs.daemon import listeners
from uemfs.daemon.access import AuthenticatedClient, Authenticator
from uemfs.daemon.certificate import CertificateWatch
from uemfs.daemon.config import Config, credentials_of
from uemfs.daemon.dialler import TlsDialler
from uemfs.daemon.draining import Draining
from uemfs.daemon.features import NodeFeatures, home_handlers
from uemfs.daemon.garbage import GarbageCollector
from uemfs.daemon.heap import keep_heap_trim
from uemfs.daemon.metrics import Metrics
from uemfs.daemon.provided import keys, output_archive
from uemfs.daemon.provided.lifecycle import ProvidedConfig, ProvidedLifecycle
from uemfs.daemon.server_tags import ServerTags
from uemfs.export.relay.files import LoansDirectory
from uemfs.export.relay.service import ExportRelay
from uemfs.jobs.clones.submitting import Submitter
from uemfs.jobs.job import HomeContext, HomeTimeouts
from uemfs.jobs.service import JobService
from uemfs.jobs.storage.store import JobStore
from uemfs.model.record import Facts
from uemfs.model.resources import NEVER
from uemfs.ninep.server import Server
from uemfs.node.service import NodeOptions, NodeService
from uemfs.peer import network
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.discovery import Announcement, Discovery
from uemfs.peer.identity import EVERYONE, Identity, user_name
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.metrics import GetMetrics
from uemfs.peer.messages.provided import Leave
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.tls import Credentials
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.index import Index, RecordSource
from uemfs.registry.service import Registry
from uemfs.registry.uplink import Uplink, UplinkConfig
from uemfs.store.database import Database
from uemfs.tree.errors import Errors
from uemfs.tree.user_session import LocalServer
from uemfs.tree.views import OtherViews
from uemfs.verbs.service import VerbService

NEW_CERTIFICATE_S = 10.0
KEPT_INPUT_BYTES = 1 << 30  # for a job that may run again

log = logging.getLogger(__name__)


def serve(config: Config, provided: ProvidedConfig | None = None) -> int:
    """Until SIGTERM, SIGINT or `halt`, or a provided node's leaving. Raises OSError if it fails."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_run(config, provided))
    return 0


async def _run(config: Config, provided: ProvidedConfig | None) -> None:
    async with AsyncExitStack() as stack:
        await Daemon(config, stack, provided).run()


class Daemon:
    def __init__(
        self, config: Config, stack: AsyncExitStack, provided: ProvidedConfig | None = None
    ) -> None:
        """The parts that every daemon has, each after those that it needs."""
        self._config, self._stack, self._provided = config, stack, provided
        self._collector = GarbageCollector()
        self._lifecycle: ProvidedLifecycle | None = None
        # A provided node's registry will renew a certificate that has expired.
        credentials = credentials_of(config, may_be_expired=bool(provided))
        self._me = Identity(config.name, config.kind, _served_users(config, credentials))
        self._database = database = Database(config.state, config.name)
        stack.callback(database.close)
        loop = asyncio.get_running_loop()
        self._ending: asyncio.Future[bool] = loop.create_future()  # whether to halt jobs too
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._end, False)
        stack.enter_context(listeners.claimed(config.socket))
        self._tcp = tcp = listeners.bind_tcp(config.listen) if config.listen else None
        addresses = network.reachable_addresses(*tcp.getsockname()[:2]) if tcp else ()

        self._index = index = Index()
        facts = Facts(
            database.incarnation, self._me.users, ends=provided.ends if provided else NEVER
        )
        self._profile = own = OwnRecord(config.name, facts, partial(index.apply, RecordSource()))
        own.show(_own_info(config, addresses))
        self._labels = ServerTags(own, database, config.tags)
        providers = None
        if config.providers and credentials:
            from uemfs.daemon.provided.supply import provider_config  # slow to import

            providers = provider_config(config, credentials, addresses, database.incarnation)
        self._certificates = None
        if credentials:
            is_extended = providers.store.has_certificate if providers else None
            self._certificates = CertificateWatch(credentials, own, bool(provided), is_extended)
        policy = config.policy_settings
        self._hierarchy = Hierarchy(index, own, addresses, bool(policy.queues or policy.prime))
        self._dialler = TlsDialler(self._certificates)
        self._mesh = Mesh(
            config.name, user_name(os.geteuid()), addresses, self._dialler, self._hierarchy.route
        )
        self._registry = Registry(
            self._mesh,
            index,
            self._hierarchy,
            own,
            database,
            state=config.state,
            socket=config.socket,
            trace_quota=config.trace_quota,
            policy=policy,
            providers=providers,
        )
        stack.push_async_callback(self._registry.close)
        self._mesh.add_handlers(self._registry.handlers())
        self._hierarchy.on_lineage.append(self._show_position)
        self._show_position()

    async def run(self) -> None:
        config, stack, registry = self._config, self._stack, self._registry
        node = await self._start_node(registry) if config.kind == "node" else None
        job_service = self._make_job_service(registry)
        home, holds = job_service.home, job_service.clones
        verbs = VerbService(
            self._mesh,
            job_service,
            registry.controls,
            node,
            self._labels.change,
            halt=lambda: self._end(True),
        )
        self._mesh.add_handlers(verbs.handlers())

        submitter = Submitter(self._mesh, self._hierarchy, is_provided=bool(self._provided))
        errors, exports = Errors(), ExportRelay()
        self._mesh.add_handlers(exports.handlers())
        host = LocalServer(
            self._mesh,
            home,
            submitter,
            self._index,
            errors,
            lambda: server.blocked(),
            OtherViews,
            partial(LoansDirectory, exports),
        )
        self._mesh.add_handlers({GetMetrics: Metrics(host, registry.event_log, config.state).text})
        server = Server(Authenticator(host, self._me, self._certificates).accept)
        stack.push_async_callback(self._mesh.close)
        stack.push_async_callback(server.close)
        for part in submitter, job_service:  # first, so that they outlast no client's job
            stack.push_async_callback(part.close)
        tasks = TaskSet()
        stack.push_async_callback(tasks.close)
        draining = node and Draining(
            self._mesh,
            self._hierarchy,
            node,
            home,
            holds,
            submitter,
            self._features.splices,
            exports,
        )
        if node and draining and self._provided:
            parts = self._mesh, self._hierarchy, node, home, draining
            self._lifecycle = ProvidedLifecycle(self._provided, *parts, config.state)
            self._mesh.add_handlers({Leave: self._lifecycle.leave})
            tasks.start(self._end_after(self._lifecycle.run()))
        elif not node:
            self._start_providers(registry, tasks)
        credentials = self._certificates.credentials if self._certificates else None
        uplink = await self._start_uplink(credentials.cluster) if credentials else None
        home.recover()
        if draining:
            draining.recover()
            tasks.start(draining.run())
        if self._tcp and credentials:
            stack.callback((await listeners.serve_tls(server, self._tcp, credentials)).close)
        stack.callback((await listeners.serve_unix(server, config.socket)).close)
        stack.callback(config.socket.unlink, missing_ok=True)
        tasks.start(keep_heap_trim())
        jobs, servers, mesh = home.active, self._index.records, self._mesh
        tasks.start(self._collector.run(lambda: len(jobs) + len(servers) + mesh.calls_served))
        if uplink:
            tasks.start(self._end_after(uplink.run()))
        if watch := self._certificates:
            tasks.start(watch.run(partial(self._drop_lapsed, server)))
            if self._provided:
                tasks.start(keys.keep_renewed(mesh, self._hierarchy, self._provided, watch))
        log.info("serving at %s", ", ".join((str(config.socket), *self._mesh.addresses)))

        if await self._ending and (halting := node or registry.providers):
            await halting.halt()
        log.info("stopping")

    def _end(self, halt: bool) -> None:
        if self._lifecycle and self._provided:  # nothing would start a provided node again
            self._lifecycle.evict("an admin halted it" if halt else self._provided.on_sigterm)
        elif not self._ending.done():
            self._ending.set_result(halt)

    def _show_position(self) -> None:
        hierarchy = self._hierarchy
        above = [name for name, _ in hierarchy.ancestors] or [self._config.name]
        self._profile.show({"parent": hierarchy.parent.name if hierarchy.parent else ""})
        self._labels.find({"site": above[-1], "rack": above[0]} if hierarchy.is_node else {})

    async def _start_node(self, registry: Registry) -> NodeService:
        config = self._config
        sizes = {"cpus": config.cpus, "mem": config.mem, "gpus": config.gpus}
        options = NodeOptions(
            config.state,
            config.socket,
            {key: size for key, size in sizes.items() if size is not None} | config.counters,
            config.first_cpu,
            config.spool_quota,
            config.stage_cache,
            config.kill_grace_s,
            config.lost_after_s,
            config.sysroot,
            config.os_profile,
            config.systems,
            config.noise_interval_s,
        )
        node = NodeService(
            self._mesh,
            self._profile,
            self._database,
            options,
            self._labels.read,
            registry.event_log.record,
        )
        self._labels.find(node.probed_tags | {"subnet": _subnet(self._mesh.addresses)})
        self._features = NodeFeatures(self._mesh, node.members)
        self._mesh.add_handlers(self._features.handlers())
        await node.start(self._features.start_hooks)
        self._stack.push_async_callback(node.close)
        self._stack.push_async_callback(self._features.close)
        registry.known_servers.on_forget.append(lambda note: node.forget_home(note.name))
        self._hierarchy.on_lineage.append(node.sweeper.hurry)
        return node

    def _make_job_service(self, registry: Registry) -> JobService:
        config, database = self._config, self._database
        store = JobStore(database)
        self._stack.callback(store.close)
        times = HomeTimeouts(
            config.idle_release_s, config.lost_after_s, config.hold_grace_s, config.retention_s
        )
        context = HomeContext(
            self._mesh,
            store,
            database.incarnation,
            config.state,
            times,
            config.spool_quota or KEPT_INPUT_BYTES,
            registry.event_log.announce,
            registry.event_log.record,
            lambda: self._hierarchy.is_cut_off,
            bool(config.providers),
            _has_new_certificate(config),
        )
        service = JobService(context, self._profile)
        self._mesh.add_handlers(service.handlers())
        home = service.home
        self._mesh.add_handlers(home_handlers(home))
        self._index.on_record.append(home.reconciler.notice)
        self._hierarchy.on_lineage.append(home.reconciler.look_again)
        registry.known_servers.on_forget.append(lambda note: home.forget_node(note.name, note.why))
        return service

    def _start_providers(self, registry: Registry, tasks: TaskSet) -> None:
        """What nodes have left is served even if their providers are configured no more."""
        config = self._config
        if registry.providers:
            self._mesh.add_handlers(registry.providers.handlers())
            self._stack.push_async_callback(registry.providers.close)
        if config.providers or (config.state / output_archive.DIRECTORY).exists():
            check = registry.providers.allocation_of if registry.providers else None
            kept = output_archive.OutputArchive(self._mesh, config.state, config.spool_quota, check)
            tasks.start(kept.sweep_forever())

    async def _start_uplink(self, cluster: str) -> Uplink:
        config, discovery = self._config, Discovery(self._config.interfaces)
        options = UplinkConfig(
            config.parent, config.peers, config.level, config.tags.get("rack", "")
        )
        uplink = Uplink(self._mesh, self._hierarchy, self._database, options, discovery.registries)
        if config.zeroconf:
            addresses = self._mesh.addresses
            me = Announcement(config.name, config.kind, cluster, config.level, addresses)
            self._stack.push_async_callback(discovery.close)
            await discovery.start(me, uplink.look_again)
        return uplink

    def _drop_lapsed(self, server: Server) -> None:
        """Close the connections whose certificates have expired or been revoked."""
        server.hang_up(lambda it: isinstance(it, AuthenticatedClient) and it.has_lapsed())
        self._dialler.drop_lapsed()

    async def _end_after(self, work: Awaitable[None]) -> None:
        try:
            await work
        except OSError as failure:
            if not self._ending.done():
                self._ending.set_exception(failure)
        if not self._ending.done():
            self._ending.set_result(False)


def _own_info(config: Config, addresses: tuple[str, ...]) -> dict[str, str]:
    return {
        "kind": config.kind,
        "name": config.name,
        "state": "up",
        "pid": str(os.getpid()),
        "config": str(config.path),
        "addr": addresses[0] if addresses else str(config.socket),
        "parent": "",
        "booted": f"{time.time():.0f}",
        "uem_version": version("uemfs"),
    }


def _served_users(config: Config, credentials: Credentials | None) -> tuple[str, ...]:
    """Only root can run jobs as others. A registry runs none, so its certificate decides."""
    own = user_name(os.geteuid())
    if config.kind == "registry" and credentials:
        return credentials.identity.users
    if os.geteuid() != 0:
        return (own,)
    return tuple(dict.fromkeys((*(credentials.identity.users if credentials else [EVERYONE]), own)))


def _has_new_certificate(config: Config) -> bool:
    path = config.certificate
    return path is not None and abs(time.time() - path.stat().st_mtime) < NEW_CERTIFICATE_S


def _subnet(addresses: tuple[str, ...]) -> str:
    return network.subnet_of(
        addresses[0].rpartition(":")[0].strip("[]") if addresses else "127.0.0.1"
    )
