"""Gathering small writes, each of which would otherwise cost a round trip to the caller.

The kernel's own cache of writes would do that too, but it then ignores the caller's sizes.
"""

import errno
import threading
import time

from uemfs.export.fuse.client import ExportClient
from uemfs.export.wire import MAX_DATA_BYTES
from uemfs.ninep import codec

DELAY_S = 0.02


class WriteBuffer:
    """At most one range of one file waits, so all writes keep their order."""

    def __init__(self, client: ExportClient) -> None:
        self._client = client
        self._fid, self._offset, self._data = 0, 0, bytearray()
        self._failures: dict[int, OSError] = {}
        self._lock, self._waiting = threading.Lock(), threading.Event()
        threading.Thread(target=self._send_in_time, daemon=True).start()

    def add(self, fid: int, offset: int, data: bytes) -> None:
        with self._lock:
            follows = (fid, offset) == (self._fid, self._offset + len(self._data))
            if not follows or len(self._data) + len(data) > MAX_DATA_BYTES:
                self._send()
                self._fid, self._offset = fid, offset
            self.check(fid)
            self._data += data
            self._waiting.set()

    def send(self) -> None:
        with self._lock:
            self._send()

    def check(self, fid: int) -> None:
        """Once a write has been lost, every later write, sync and close of that open fails."""
        if failure := self._failures.get(fid):
            raise OSError(failure.errno, failure.strerror)

    def forget(self, fid: int) -> None:
        self._failures.pop(fid, None)

    def _send(self) -> None:
        data, self._data = self._data, bytearray()
        try:
            while data:
                ((count,),) = self._client.call((codec.TWRITE, (self._fid, self._offset, data)))
                if not count:
                    raise OSError(errno.EIO, "the export server takes no more")
                self._offset, data = self._offset + count, data[count:]
        except OSError as error:
            self._failures[self._fid] = error

    def _send_in_time(self) -> None:
        while self._waiting.wait():
            time.sleep(DELAY_S)
            self._waiting.clear()
            self.send()
