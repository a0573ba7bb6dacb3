"""Giving a registry its providers."""

import os

from uemfs.daemon.config import Config, providers_of
from uemfs.daemon.provided.keys import CertRenewer
from uemfs.peer.identity import user_name
from uemfs.peer.mesh import Mesh
from uemfs.peer.tls import Credentials
from uemfs.registry.providers.certificates import CertIssuer, authority_for
from uemfs.registry.providers.context import ProviderContext
from uemfs.registry.providers.service import Providers
from uemfs.registry.providers.store import AllocationStore
from uemfs.registry.service import Registry

HANDOVER_S = 60.0  # for a node's output, beyond its jobs' grace time

_SHARED_TIMES = ("kill_grace", "idle_release", "lost_after", "hold_grace", "retention")


def start(
    config: Config, credentials: Credentials, mesh: Mesh, registry: Registry, incarnation: str
) -> Providers:
    inherited: dict[str, object] = {it: f"{getattr(config, f'{it}_s'):f}s" for it in _SHARED_TIMES}
    inherited |= {
        it: size for it in ("spool_quota", "trace_quota") if (size := getattr(config, it))
    }
    authority, users = authority_for(credentials), credentials.identity.users
    context = ProviderContext(
        mesh,
        registry.index,
        AllocationStore(config.state),
        CertIssuer(authority, config.name, mesh.addresses, users, inherited),
        incarnation,
        user_name(os.geteuid()) if os.geteuid() else "",
        config.lost_after_s,
        config.kill_grace_s + HANDOVER_S,
        registry.event_log.announce,
        registry.write_off,
    )
    registry.providers = Providers(context, providers_of(config), registry.queue, registry.placer)
    CertRenewer(context, registry.providers, credentials)
    return registry.providers
