"""Loads mfusepy on libfuse 3, and mounts with it while leaving the request loop to the caller."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from uemfs.mount.mountpoint import top_mount

_LIBRARIES = ("libfuse3.so.3", "libfuse3.so.4")


class _Arguments(ctypes.Structure):
    _fields_ = (("count", c_int), ("words", c_void_p), ("allocated", c_int))


class _Buffer(ctypes.Structure):
    """The start of a `struct fuse_buf`, whose other fields stay zero."""

    _fields_ = (("size", c_size_t), ("flags", c_int), ("data", c_char_p), ("rest", c_size_t * 8))


class Mounted:
    """A mounted file system whose requests nobody reads yet."""

    def __init__(self, library: ctypes.CDLL, arguments: list[bytes], operations: Any) -> None:
        *options, mountpoint = arguments
        self._library = library
        self._operations = operations  # libfuse calls them for as long as any thread lives
        words = (c_char_p * (len(options) + 1))(*options)
        parsed = _Arguments(len(options), ctypes.addressof(words), 0)
        # One function: old releases export only the second name, and new ones only the first.
        new = getattr(library, "fuse_new_31", None) or library.fuse_new
        new.restype = library.fuse_get_session.restype = c_void_p
        with _complaints() as complaint:
            size = c_size_t(ctypes.sizeof(operations.contents))
            self._fuse = c_void_p(new(byref(parsed), operations, size, None))
            if not self._fuse or library.fuse_mount(self._fuse, mountpoint):
                raise OSError(
                    errno.EPERM, f"cannot mount on {os.fsdecode(mountpoint)}: {complaint()}"
                )
        self._path = os.fsdecode(mountpoint)
        self._entry = top_mount(self._path)
        self._session = c_void_p(library.fuse_get_session(self._fuse))
        self.device = os.dup(library.fuse_session_fd(self._session))

    def process(self, request: bytes) -> None:
        """Call the operation that `request` asks for, and send its reply."""
        buffer = _Buffer(len(request), 0, request)
        self._library.fuse_session_process_buf(self._session, byref(buffer))

    def unmount(self) -> None:
        """Detach it, even if it is in use."""
        self._library.fuse_exit(self._fuse)
        if top_mount(self._path) == self._entry:  # another may have taken its place
            self._library.fuse_unmount(self._fuse)


def load() -> ctypes.CDLL:
    """Left to itself, mfusepy would prefer libfuse 2."""
    chosen = os.environ.get("FUSE_LIBRARY_PATH")
    for name in [chosen] if chosen else _LIBRARIES:
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(name)
            if hasattr(library, "fuse_session_fd"):  # which libfuse 2 lacks
                os.environ["FUSE_LIBRARY_PATH"] = name
                return library
    remedy = "correct or unset FUSE_LIBRARY_PATH" if chosen else "install the package fuse3"
    raise OSError(errno.ENOENT, f"libfuse 3 was not found; {remedy}")


@contextlib.contextmanager
def mount(
    library: ctypes.CDLL, filesystem: object, mountpoint: str, **options: object
) -> Iterator[Mounted]:
    """Unmounts at the end. Requests that were read before then can still be processed."""
    import mfusepy

    made: list[Mounted] = []

    def main(_count: int, arguments: Any, operations: Any, _size: int, _data: None) -> int:
        made.append(Mounted(library, list(arguments), operations))
        return 0

    mfusepy.fuse_main_real = main  # its one way into libfuse, which would run libfuse's loop
    binding = mfusepy.FUSE(filesystem, mountpoint, raw_fi=True, **options)
    binding.operations = filesystem  # which it lets go of when `main` returns
    try:
        yield made[0]
    finally:
        made[0].unmount()


@contextlib.contextmanager
def _complaints() -> Iterator[Callable[[], str]]:
    """libfuse and fusermount3 give their reasons only on standard error."""
    saved, (caught, writer) = os.dup(2), os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    os.dup2(writer, 2)
    try:
        with open(caught, "rb", buffering=0) as pipe:
            yield lambda: " ".join(os.fsdecode(pipe.read(4096) or b"").split())
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(writer)
