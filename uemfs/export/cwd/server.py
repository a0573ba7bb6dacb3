"""The cwd server: a process on a node that reads one user's working directories as that user.

`server.py [UID GID GROUP...]` takes requests on its standard input, and exits when that ends.
So the daemon never touches a user's file, and a file system that hangs holds only threads here.
"""

import errno
import os
import struct
import sys
import threading
from contextlib import closing

from uemfs.client.caller import is_within, mount_points
from uemfs.client.rights import become
from uemfs.export.beneath import Beneath
from uemfs.export.file_server import FileServer

# A serial number, that of the listing, and the sizes of the directory's path and of the requests.
REQUEST = struct.Struct("<QQII")
REPLY = struct.Struct("<QII")  # the serial number, an errno or 0, and the size of the replies

_KEPT_LISTINGS = 32


class CwdServer:
    def __init__(self) -> None:
        self._listings: dict[tuple[int, str], FileServer] = {}
        self._lock = threading.Lock()

    def run(self) -> None:
        source = sys.stdin.buffer
        while len(header := source.read(REQUEST.size)) == REQUEST.size:
            serial, listing, path_bytes, size = REQUEST.unpack(header)
            request = serial, listing, os.fsdecode(source.read(path_bytes)), source.read(size)
            try:
                threading.Thread(target=self._answer, args=request).start()
            except RuntimeError:  # the user's limit on processes
                self._reply(serial, errno.EAGAIN)

    def _answer(self, serial: int, listing: int, directory: str, requests: bytes) -> None:
        try:
            failure, replies = 0, self._serve(listing, directory, requests)
        except OSError as error:
            failure, replies = error.errno or errno.EIO, b""
        self._reply(serial, failure, replies)

    def _serve(self, listing: int, directory: str, requests: bytes) -> bytes:
        if server := self._listings.get((listing, directory)):
            replies = server.serve(requests)
        else:
            trees = mount_points()  # a request to one of those could wait for this very answer
            if is_within(os.path.realpath(directory), trees):
                raise OSError(errno.EACCES, "it is in a cluster's own tree")
            with closing(Beneath(directory, trees)) as beneath:
                replies = (server := FileServer(beneath, read_only=True)).serve(requests)
        with self._lock:
            self._listings.pop((listing, directory), None)
            if listing and server.has_open_files:
                self._listings[listing, directory] = server
                if len(self._listings) > _KEPT_LISTINGS:
                    del self._listings[next(iter(self._listings))]
        return replies

    def _reply(self, serial: int, failure: int, replies: bytes = b"") -> None:
        with self._lock:
            sys.stdout.buffer.write(REPLY.pack(serial, failure, len(replies)) + replies)
            sys.stdout.buffer.flush()


def main(ids: list[int]) -> None:
    """All imports are done by now, since the user may be unable to read the daemon's Python."""
    become(ids)
    CwdServer().run()
    os._exit(0)  # without waiting for threads that hang


if __name__ == "__main__":
    main([int(it) for it in sys.argv[1:]])
