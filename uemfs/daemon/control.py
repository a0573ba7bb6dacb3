"""A server's own `ctl`, and its tags."""

import errno
from collections.abc import Callable, Mapping

from uemfs.model import tags
from uemfs.model.commands import Command
from uemfs.node.service import NodeService
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.registry import DefineView, Forget
from uemfs.peer.messages.server import CommandServer
from uemfs.peer.own_record import OwnRecord
from uemfs.peer.requests import TOP
from uemfs.store.database import Database


class ServerTags:
    """Tags from `ctl` override the configured ones, which override those that are found out."""

    def __init__(
        self, profile: OwnRecord, database: Database, configured: Mapping[str, str]
    ) -> None:
        self._profile, self._database, self._configured = profile, database, configured
        self._found: dict[str, str] = {}
        self._read: dict[str, str] = {}  # from the operating system; nothing overrides these
        self._chosen = database.setting("tags", dict[str, str | None], {})

    def find(self, found: Mapping[str, str]) -> None:
        self._found |= found
        self._profile.show(self._all())

    def read(self, values: Mapping[str, str]) -> None:
        gone, self._read = dict.fromkeys(self._read), dict(values)
        self._profile.show(gone | self._all())

    def obey(self, command: Command) -> None:
        counters = self._profile.record.counters
        owned = {*tags.NODE_KEYS, *counters, *(f"{counter}_free" for counter in counters)}
        owned |= self._read.keys()
        present = {key: value for key, value in self._all().items() if value is not None}
        try:
            changes = tags.changes(command.verb, command.words, present, owned)
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{command.verb}: {error}") from None
        beneath = {*self._found, *self._configured}
        chosen = {
            key: value
            for key, value in (self._chosen | changes).items()
            if value is not None or key in beneath
        }
        self._database.save("tags", chosen)
        self._chosen = chosen
        self._profile.show(changes)

    def _all(self) -> dict[str, str | None]:
        return {**self._found, **self._configured, **self._chosen, **self._read}


class Control:
    def __init__(
        self, mesh: Mesh, labels: ServerTags, node: NodeService | None, halt: Callable[[], None]
    ) -> None:
        self._mesh, self._labels, self._node, self._halt = mesh, labels, node, halt
        mesh.serve(CommandServer, self._obey)

    async def _obey(self, request: CommandServer, origin: Origin) -> None:
        command, caller = request.command, origin.caller
        command.check(*(("server", "node") if self._node else ("server",)))
        verb, words = command.verb, command.words
        if verb in ("view", "unview"):
            return await self._mesh.call(TOP, DefineView(words[0], tuple(words[1:])), caller)
        caller.require_admin(f"{verb} a server")
        if verb == "forget":
            return await self._mesh.call(TOP, Forget(words[0].lower()), caller)
        if verb == "halt":
            return self._halt()
        if verb in ("tag", "untag"):
            return self._labels.obey(command)
        assert self._node
        if verb == "drain":
            await self._node.availability.before_drain()
        return self._node.obey(command)
