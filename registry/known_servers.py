"""Remembering servers across a restart, so that one that is away is down and not unknown."""

import asyncio
import logging

from uemfs.model.record import Patch, ServerRecord
from uemfs.registry.index import Index, RecordSource, whole
from uemfs.registry.matching import is_volatile
from uemfs.store.database import Database, pack, unpack

SAVE_DELAY_S = 0.2
MAX_FORGOTTEN = 10_000

log = logging.getLogger(__name__)


class KnownServers:
    def __init__(self, index: Index, database: Database, own_name: str) -> None:
        self._index, self._database, self._own_name = index, database, own_name
        self._unsaved: set[str] = set()
        database.write("CREATE TABLE IF NOT EXISTS servers (name TEXT PRIMARY KEY, record BLOB)")
        source = RecordSource()
        for name, stored in database.read("SELECT name, record FROM servers"):
            if record := unpack(stored, ServerRecord, f"the record of {name}"):
                index.apply(source, whole(record))
        self._saved = set(index.records)
        self._forgotten = database.setting("forgotten", list[str], [])
        index.on_record.append(self._changed)

    def forget(self, name: str) -> None:
        self._index.remove(name)
        self._saved.discard(name)
        self._forgotten = [*(it for it in self._forgotten if it != name), name][-MAX_FORGOTTEN:]
        self._database.save("forgotten", self._forgotten)
        self._database.write("DELETE FROM servers WHERE name = ?", name)

    def was_forgotten(self, name: str) -> bool:
        return name not in self._index.records and name in self._forgotten

    def save(self) -> None:
        names, self._unsaved = self._unsaved, set()
        records = filter(None, map(self._index.records.get, names))
        sql = "INSERT OR REPLACE INTO servers VALUES (?, ?)"
        try:
            self._database.write_all([(sql, (it.name, pack(_as_down(it)))) for it in records])
        except OSError as error:
            log.warning("the list of servers could not be saved: %s", error.strerror)

    def _changed(self, record: ServerRecord, patch: Patch) -> None:
        lasting = patch.whole or patch.facts or not all(map(is_volatile, patch.info))
        if lasting and record.name != self._own_name:
            if record.name not in self._saved:  # unknown after a crash, its jobs would be lost
                self._saved.add(record.name)
                asyncio.get_running_loop().call_soon(self.save)
            elif not self._unsaved:
                asyncio.get_running_loop().call_later(SAVE_DELAY_S, self.save)
            self._unsaved.add(record.name)


def _as_down(record: ServerRecord) -> ServerRecord:
    return ServerRecord(record.name, record.info | {"state": "down"}, facts=record.facts)
