"""The 9P client with which an export mount calls the export server."""

import errno
import itertools
import os
from collections.abc import Sequence

from uemfs.client.session import Session
from uemfs.export import wire
from uemfs.export.message_file import MessageFile
from uemfs.ninep import codec
from uemfs.ninep.codec import Fields, Message

_ROOT = 0

_Lane = tuple[int, MessageFile]  # its number, and its open file in `loans/`


class ExportClient:
    """A lane carries one call at a time. The messages of one call cost one round trip."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._path = session, f"loans/{name}"
        self._id = int.from_bytes(os.urandom(8))
        self._lanes, self._serials = itertools.count(), itertools.count()
        self._fids = itertools.count()
        self._idle_lanes: list[_Lane] = []

    def new_fid(self) -> int:
        return next(self._fids) % (codec.NO_FID - 1) + 1

    def walk(self, fid: int, names: Sequence[str]) -> Message:
        return codec.TWALK, (_ROOT, fid, names)

    def call(self, *messages: Message) -> list[Fields]:
        """All take effect, in order. The first that fails raises."""
        try:
            lane = self._idle_lanes.pop()
        except IndexError:
            lane = next(self._lanes), MessageFile(self._session, self._path, os.O_RDWR)
            self._exchange(lane, [(codec.TATTACH, (_ROOT, codec.NO_FID, "", "", codec.NO_UID))])
        try:
            return self._exchange(lane, messages)
        finally:
            self._idle_lanes.append(lane)

    def on(self, names: Sequence[str], *calls: Message) -> list[Fields]:
        """Calls on the file of those names, as `with_fid` takes them."""
        fid = self.new_fid()
        walk, clunk = self.walk(fid, names), (codec.TCLUNK, (fid,))
        return self.call(walk, *with_fid(fid, *calls), clunk)[1:-1]

    def _exchange(self, lane: _Lane, messages: Sequence[Message]) -> list[Fields]:
        number, file = lane
        header = wire.NINEP_HEADER.pack(self._id, number, next(self._serials))
        requests = (codec.LINUX.encode(kind, 0, fields) for kind, fields in messages)
        framer, replies = codec.Framer(codec.MAX_MESSAGE_BYTES), []
        framer.feed(file.ask(b"".join((wire.NINEP, header, *requests))))
        while frame := framer.pop():
            kind, _, fields = codec.LINUX.decode(frame)
            if kind == codec.RLERROR:
                raise OSError(fields[0], "the export server refused")
            replies.append(fields)
        if len(replies) != len(messages):
            raise OSError(errno.EIO, "the export server did not answer every request")
        return replies


def with_fid(fid: int, *calls: Message) -> list[Message]:
    """Complete calls whose fields lack their first, which is a fid."""
    return [(kind, (fid, *fields)) for kind, fields in calls]
