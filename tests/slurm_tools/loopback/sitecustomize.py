"""Every Python of a workflow loads this, which refuses and records any address but loopback's."""

import os
import sys


def _check(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        address = arguments[1]
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
            with open(os.environ["REFUSED_ADDRESSES"], "a") as log:
                print(event, address, sys.argv, file=log)
            raise PermissionError(f"{address} is not on loopback")


sys.addaudithook(_check)
