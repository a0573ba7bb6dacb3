"""Gives each lookup of a file an inode of its own, by an alias that only libfuse sees.

The kernel keeps one size and one set of pages for an inode, while each open of `info` has content
of its own. And behind a blocked write it makes an inode's other writers wait, past any signal.
"""

import re
from collections.abc import Callable

from uemfs.fuse import kernel
from uemfs.fuse.calls import serving
from uemfs.fuse.kernel import Op
from uemfs.mount.handles import MountHandle

_ALIAS = re.compile("//[0-9]+")  # no real name holds a slash
_SLOW_TO_WRITE = "/ctl", "/stdin", "/tasks"
# Of threads that look up one name together only one gets a new inode, and the kernel has the rest
# ask again. After so many tries they share the inode without an alias, or it would take n² tries.
_MAX_TRIES = 6
_REMEMBERED_TRIES = 1 << 16
_REMEMBERED_FILES = 4096


class Aliases:
    """Its methods act for the request that the calling thread serves."""

    def __init__(self, device: int, process: Callable[[bytes], None]) -> None:
        self._device, self._process = device, process
        self._tries: dict[tuple[int, str], int] = {}  # by caller and name
        self._handles: dict[tuple[str, int | None], MountHandle] = {}
        self._files: dict[tuple[int, bytes], str] = {}  # names, by the subject of their lookup

    def process(self, request: bytes) -> None:
        """Pass it to libfuse. A name that is known to be a file's goes straight to its alias."""
        is_lookup = kernel.header(request)[0] == Op.LOOKUP
        name = self._files.get(kernel.subject(request)) if is_lookup else None
        if not (name and self.look_up_alias(name)):
            self._process(request)

    def look_up_alias(self, name: str) -> bool:
        """Whether it has answered the lookup. The kernel will then refuse any other answer."""
        if len(self._tries) >= _REMEMBERED_TRIES:
            self._tries.clear()
        if len(self._files) >= _REMEMBERED_FILES:
            self._files.clear()
        self._files[kernel.subject(serving.call.request)] = name
        key = serving.call.pid, name
        tries = self._tries[key] = self._tries.get(key, 0) + 1
        if tries > _MAX_TRIES and not name.endswith(_SLOW_TO_WRITE):
            return False
        alias = b"%s//%d" % (kernel.looked_up_name(serving.call.request), serving.call.unique)
        self._process(kernel.with_name(serving.call.request, alias))
        return True

    def lookup_ended(self, name: str) -> None:
        """The caller has gone on to use the file, so its count of tries can go."""
        self._tries.pop((serving.call.pid, without_aliases(name)), None)

    def opened(self, name: str, handle: MountHandle) -> Callable[[], None]:
        """Note it for fstat, which does not say what handle it means. Returns how to forget it."""
        key = _handle_key(name)
        self._handles[key] = handle

        def forget() -> None:
            if self._handles.get(key) is handle:
                self._handles.pop(key, None)

        return forget

    def handle(self, name: str) -> MountHandle | None:
        return self._handles.get(_handle_key(name))

    def keep_size(self) -> None:
        """Let this GETATTR tell its caller 0, but not `sendfile`, which would copy nothing."""
        kernel.send(self._device, kernel.stale_attributes(serving.call.request))


def is_alias(name: str) -> bool:
    return "//" in name


def without_aliases(name: str) -> str:
    return _ALIAS.sub("", name)


def _handle_key(name: str) -> tuple[str, int | None]:
    return name, None if is_alias(name) else serving.call.pid
