"""SOCKET LOAN [UID GID GROUP...], as a shepherd starts it, with the device to come on stdin."""

import os
import socket
import sys
from contextlib import suppress

from uemfs.client.rights import become
from uemfs.client.session import Session
from uemfs.mount.borrowed.loop import serve

PATIENCE_S = 30  # for the node's daemon to come back

address, loan, *ids = sys.argv[1:]
become([int(it) for it in ids])
with suppress(OSError):  # a shepherd that does not wait for this
    os.write(0, b"\0")  # ready; until here, it reads our errors
os.dup2(1, 2)  # /dev/null
session = Session(address, patience_s=PATIENCE_S)
for device in socket.recv_fds(socket.socket(fileno=0), 1, 1)[1]:
    serve(device, session, loan)
os._exit(0)  # whatever its threads wait for
