"""SOCKET EXPORT [UID GID GROUP...], as a shepherd starts it, with the device to come on stdin."""

import os
import socket
import sys
import threading
from contextlib import suppress

from uemfs.client.rights import become
from uemfs.client.session import Session
from uemfs.export.fuse.client import ExportClient
from uemfs.export.fuse.handler import ExportHandler
from uemfs.export.fuse.operations import Operations
from uemfs.fuse.loop import FuseLoop

PATIENCE_S = 30  # for the node's daemon to come back

address, name, *ids = sys.argv[1:]
become([int(it) for it in ids])
with suppress(OSError):  # the shepherd has given up, and no device will come
    os.write(0, b"\0")  # ready; until here, the shepherd reads our errors
os.dup2(1, 2)  # /dev/null
client = ExportClient(Session(address, patience_s=PATIENCE_S), name)
for device in socket.recv_fds(socket.socket(fileno=0), 1, 1)[1]:
    unmounted = threading.Event()
    FuseLoop(device, ExportHandler(device, Operations(client)), unmounted.set)
    unmounted.wait()
os._exit(0)  # whatever its threads wait for
