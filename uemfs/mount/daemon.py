"""`uem mount`: mounts the tree, serves it until it is stopped, and unmounts it."""

import contextlib
import ctypes
import errno
import os
import signal
import threading

from uemfs.client.address import find
from uemfs.client.caller import is_within
from uemfs.fuse.loop import FuseLoop
from uemfs.mount import libfuse, mountpoint
from uemfs.mount.aliases import Aliases
from uemfs.mount.filesystem import Filesystem
from uemfs.mount.handler import TreeHandler
from uemfs.mount.users import Users

_CLOSE_TIMEOUT_S = 2
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h


def serve(directory: str, addr: str | None = None, allow_other: bool = False) -> None:
    """Show the tree on `directory` until a signal comes or it is unmounted."""
    mountpoint.check_device()
    library = libfuse.load()
    path = mountpoint.prepare(directory)
    address = _address_outside(find(addr), path)
    _reuse_buffers()
    users = Users(address)
    stops = {signal.SIGTERM, signal.SIGINT}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stops.add(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)  # before any thread, so that all inherit it
    main_thread = threading.get_ident()
    filesystem = Filesystem(users, path)
    mounting = libfuse.mount(
        library,
        filesystem,
        path,
        fsname=mountpoint.SUBTYPE,
        subtype=mountpoint.SUBTYPE,
        allow_other=allow_other,
        use_ino=True,
        entry_timeout=0,
        negative_timeout=0,
        attr_timeout=0,
    )
    with contextlib.closing(users), mounting as mounted:
        filesystem.aliases = Aliases(mounted.device, mounted.process)
        handler = TreeHandler(filesystem.aliases.process)
        loop = FuseLoop(
            mounted.device, handler, lambda: signal.pthread_kill(main_thread, signal.SIGTERM)
        )
        signal.sigwait(stops)
        loop.stop()
        handler.await_closes(_CLOSE_TIMEOUT_S)


def _reuse_buffers() -> None:
    """By default glibc maps each large buffer afresh, and the page faults outweigh the copying."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def _address_outside(address: str, path: str) -> str:
    """An address that still leads to the server once the tree is mounted on `path`."""
    if "/" not in address:
        return address
    if is_within(os.path.realpath(address), [path]):
        raise OSError(
            errno.EINVAL, f"a mount on {path} would hide the socket {address}; mount elsewhere"
        )
    return os.path.abspath(address)
