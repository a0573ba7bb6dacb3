"""Keeping, for other homes, how far they have counted their jobs, should they lose their state."""

from uemfs.peer.mesh import Origin
from uemfs.peer.messages.recovery import LastNumber, NoteNumber
from uemfs.store.database import Database


class LastNumbers:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def note(self, request: NoteNumber, origin: Origin) -> LastNumber | None:
        key = f"last_job of {origin.server}"
        earlier = self._database.setting(key, LastNumber, LastNumber("", -1))
        if request.last.number > earlier.number:
            self._database.save(key, request.last)
        return earlier if earlier.incarnation else None
