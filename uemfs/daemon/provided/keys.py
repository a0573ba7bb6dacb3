"""A provided node's certificate lasts as long as its allocation, and a week at most.

How long an allocation waits to begin is unknown when its papers are made. So the registry, and it
alone, accepts an expired certificate for as long as the allocation lives, and issues the next.
"""

import asyncio
import errno
import logging
import os
import time
from typing import TYPE_CHECKING

from uemfs.daemon.certificate import CertificateWatch
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.provided import KEY_MARGIN_S, KEY_TERM_S, RenewKey
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.tls import Credentials
from uemfs.registry.hierarchy import Hierarchy

if TYPE_CHECKING:
    from uemfs.registry.providers.context import ProviderContext
    from uemfs.registry.providers.service import Providers

LOOK_S = 600.0  # well within the margin, as an allocation may be extended at its last moment
RETRY_S = (0.1, 60.0)  # the first pause and the longest

log = logging.getLogger(__name__)


class CertRenewer:
    """At the registry."""

    def __init__(
        self, context: "ProviderContext", providers: "Providers", credentials: Credentials
    ) -> None:
        self._context, self._providers = context, providers
        credentials.is_extended = self._is_live
        context.mesh.serve(RenewKey, self._renew)

    def _is_live(self, serial: int) -> bool:
        return any(serial in entry.serials for entry in self._context.ledger.contents.entries)

    async def _renew(self, request: RenewKey, origin: Origin) -> bytes:
        context, name = self._context, origin.server
        entry = self._providers.lease_of(name).entry
        left_s = context.index.records[name].facts.ends - time.monotonic()
        serial, text = await context.call(context.issuer.key, name, left_s)
        if entry.ending:  # it may have been revoked already, and this one would not be
            raise OSError(errno.ECANCELED, f"{entry.allocation.name} is being given back")
        entry.serials = (*entry.serials, serial)
        await context.save()
        return text


async def keep_renewed(
    mesh: Mesh,
    hierarchy: Hierarchy,
    registry: str,
    profile: OwnRecord,
    credentials: Credentials,
    watch: CertificateWatch,
) -> None:
    """At the node."""
    pause_s = RETRY_S[0]
    while True:
        await hierarchy.changes.until(lambda: hierarchy.parent)
        needed_s = min(profile.record.facts.ends - time.monotonic(), KEY_TERM_S / 2)
        try:
            if credentials.expires < time.time() + needed_s + KEY_MARGIN_S / 2:
                text = await mesh.call(registry, RenewKey())
                await asyncio.to_thread(_replace, credentials.path, text)
                watch.reload()
        except OSError as error:
            log.warning("its certificate could not be renewed: %s", error.strerror)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_S[1])
        else:
            pause_s = RETRY_S[0]
            await asyncio.sleep(LOOK_S)


def _replace(path: str, text: bytes) -> None:
    draft = f"{path}.new"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(text)
    os.replace(draft, path)
