"""An exported directory, as its lender answers for it."""

import errno
import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from uemfs.export import wire
from uemfs.export.beneath import Beneath
from uemfs.export.server import FileServer

MAX_LANES = 65536


@dataclass
class _Lane:
    """One request at a time. Its last is remembered, so that a repeat takes effect only once."""

    busy: threading.Lock = field(default_factory=threading.Lock)
    serial: int = -1
    replies: bytes = b""


class Export:
    def __init__(self, directory: str, barred: Collection[str] = ()) -> None:
        beneath = self._beneath = Beneath(directory, barred)
        self._servers: dict[int, FileServer] = defaultdict(lambda: FileServer(beneath))
        self._lanes: dict[tuple[int, int], _Lane] = defaultdict(_Lane)
        self._arriving = threading.Lock()

    def answer(self, kind: bytes, question: bytes) -> bytes:
        if kind != wire.NINEP or len(question) < wire.TURN.size:
            raise OSError(errno.EINVAL, "an export is asked in 9P")
        borrower, number, serial = wire.TURN.unpack_from(question)
        with self._arriving:
            if (borrower, number) not in self._lanes and len(self._lanes) >= MAX_LANES:
                raise OSError(errno.EDQUOT, "the export has too many borrowers")
            server, lane = self._servers[borrower], self._lanes[borrower, number]
        with lane.busy:
            if serial > lane.serial:
                lane.serial, lane.replies = serial, b""
                lane.replies = server.serve(question[wire.TURN.size :])
            return lane.replies

    def close(self) -> None:
        self._servers.clear()
        self._beneath.close()
