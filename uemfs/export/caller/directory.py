"""An exported directory, as the export server serves it."""

import errno
import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from uemfs.export import wire
from uemfs.export.beneath import Beneath
from uemfs.export.file_server import FileServer

MAX_LANES = 65536


@dataclass
class _Lane:
    """One request at a time. Its last is remembered, so that a repeat takes effect only once."""

    busy: threading.Lock = field(default_factory=threading.Lock)
    serial: int = -1
    replies: bytes = b""


class ExportedDirectory:
    def __init__(self, directory: str, barred: Collection[str] = ()) -> None:
        beneath = self._beneath = Beneath(directory, barred)
        self._servers: dict[int, FileServer] = defaultdict(lambda: FileServer(beneath))
        self._lanes: dict[tuple[int, int], _Lane] = defaultdict(_Lane)
        self._adding = threading.Lock()

    def answer(self, kind: bytes, request: bytes) -> bytes:
        if kind != wire.NINEP or len(request) < wire.NINEP_HEADER.size:
            raise OSError(errno.EINVAL, "an export takes only 9P requests")
        mount, number, serial = wire.NINEP_HEADER.unpack_from(request)
        with self._adding:
            if (mount, number) not in self._lanes and len(self._lanes) >= MAX_LANES:
                raise OSError(errno.EDQUOT, "the export has too many mounts")
            server, lane = self._servers[mount], self._lanes[mount, number]
        with lane.busy:
            if serial > lane.serial:
                lane.serial, lane.replies = serial, b""
                lane.replies = server.serve(request[wire.NINEP_HEADER.size :])
            return lane.replies

    def close(self) -> None:
        self._servers.clear()
        self._beneath.close()
