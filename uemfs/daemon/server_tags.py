"""A server's tags."""

from collections.abc import Mapping

from uemfs.model import tags
from uemfs.model.commands import Command
from uemfs.peer.own_record import OwnRecord
from uemfs.store.database import Database


class ServerTags:
    """Tags from `ctl` override the configured ones, which override those that are found out."""

    def __init__(
        self, own_record: OwnRecord, database: Database, configured: Mapping[str, str]
    ) -> None:
        self._own_record, self._database, self._configured = own_record, database, configured
        self._found: dict[str, str] = {}
        self._read: dict[str, str] = {}  # from the operating system; nothing overrides these
        self._chosen = database.setting("tags", dict[str, str | None], {})

    def find(self, found: Mapping[str, str]) -> None:
        self._found |= found
        self._own_record.show(self._all())

    def read(self, values: Mapping[str, str]) -> None:
        gone, self._read = dict.fromkeys(self._read), dict(values)
        self._own_record.show(gone | self._all())

    def change(self, command: Command) -> None:
        """Obey `tag` or `untag`."""
        counters = self._own_record.record.counters
        owned = {*tags.NODE_KEYS, *counters, *(f"{counter}_free" for counter in counters)}
        owned |= self._read.keys()
        present = {key: value for key, value in self._all().items() if value is not None}
        changes = tags.changes(command.verb, command.words, present, owned)
        beneath = {*self._found, *self._configured}
        chosen = {
            key: value
            for key, value in (self._chosen | changes).items()
            if value is not None or key in beneath
        }
        self._database.save("tags", chosen)
        self._chosen = chosen
        self._own_record.show(changes)

    def _all(self) -> dict[str, str | None]:
        return {**self._found, **self._configured, **self._chosen, **self._read}
