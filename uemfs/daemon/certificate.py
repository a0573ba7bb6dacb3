"""A daemon's certificate over time: it is renewed or runs out, and so are those of others."""

import asyncio
import logging
import time

from uemfs.daemon.access import AuthenticatedClient
from uemfs.daemon.dialler import TlsDialler
from uemfs.model.expiry import EXPIRES
from uemfs.ninep.server import Server
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.renewal import note_expiry
from uemfs.peer.tls import Credentials

CHECK_S = 5.0
REMINDER_S = 86400.0

log = logging.getLogger(__name__)


class CertificateWatch:
    def __init__(self, credentials: Credentials, profile: OwnRecord, is_provided: bool) -> None:
        """A provided node's certificate is meant to be short, so nobody is warned of that."""
        self._credentials, self._profile, self._is_provided = credentials, profile, is_provided
        self._said: set[str] = set()  # today
        self._day_began = time.monotonic()
        credentials.on_refusal = lambda error: self._say(f"refused: {error.strerror}")
        self._report()

    async def run(self, server: Server, dialler: TlsDialler) -> None:
        while True:
            await asyncio.sleep(CHECK_S)
            self.reload()
            server.hang_up(
                lambda client: isinstance(client, AuthenticatedClient) and client.has_lapsed()
            )
            dialler.drop_lapsed()

    def reload(self) -> None:
        credentials, users = self._credentials, self._credentials.identity.users
        if credentials.has_expired:
            note_expiry()
        try:
            if credentials.reload():
                log.info("%s has been renewed", credentials.path)
        except OSError as error:
            log.warning("the earlier certificate stays in use: %s", error.strerror)
        if credentials.identity.users != users:
            log.warning("the new certificate names other users; restart this daemon to serve them")
        self._report()

    def _report(self) -> None:
        self._profile.show({EXPIRES: f"{self._credentials.expires:.0f}"})
        if not self._is_provided and (warning := self._credentials.warning()):
            self._say(warning)

    def _say(self, warning: str) -> None:
        if time.monotonic() > self._day_began + REMINDER_S:
            self._said, self._day_began = set(), time.monotonic()
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)
