"""A provided node's certificate lasts as long as its allocation, and a week at most.

How long an allocation waits to begin is unknown when its certificates are issued. So the registry,
and it alone, accepts an expired one for as long as the allocation lives, and issues the next.
"""

import asyncio
import logging
import os
import time

from uemfs.daemon.certificate import CertificateWatch
from uemfs.daemon.provided.lifecycle import ProvidedConfig
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.provided import KEY_MARGIN_S, KEY_TERM_S, RenewKey
from uemfs.registry.hierarchy import Hierarchy

LOOK_S = 600.0  # well within the margin, as an allocation may be extended at its last moment
RETRY_S = (0.1, 60.0)  # the first pause and the longest

log = logging.getLogger(__name__)


async def keep_renewed(
    mesh: Mesh, hierarchy: Hierarchy, provided: ProvidedConfig, watch: CertificateWatch
) -> None:
    credentials = watch.credentials
    pause_s = RETRY_S[0]
    while True:
        await hierarchy.changes.until(lambda: hierarchy.parent)
        needed_s = min(provided.ends - time.monotonic(), KEY_TERM_S / 2)
        try:
            if credentials.expires < time.time() + needed_s + KEY_MARGIN_S / 2:
                text = await mesh.call(provided.registry, RenewKey())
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
