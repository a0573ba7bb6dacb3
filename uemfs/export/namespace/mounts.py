"""Makes a member's mount namespace.

Every path is followed with the user's rights, and mounts are made between descriptors. The user
decides what it shows anywhere, /etc included, so nothing in it may gain privileges.
"""

import _socket
import errno
import os
import stat
import sys

from uemfs.export.namespace import ANCHOR, TREE, helpers, syscalls
from uemfs.node.shepherd.extension import Extension
from uemfs.node.shepherd.order import Order
from uemfs.node.shepherd.system import O_PATH, write_file

_KNOWN_PLACES = "HOME", "UEM_ADDR"

_held: list[object] = []  # what must stay open for as long as the shepherd lives


class OwnNamespace(Extension):
    def before_user(self) -> None:
        order = self.order
        paths = sorted(order.exports)  # parents first; a staged path has an empty name
        fuses = {path: helpers.start_fuse(order, name) for path, name in paths if name}
        cleaner = helpers.start_cleaner(order)
        _held.append(cleaner)
        _unshare()
        devices = {path: _open_device() for path in fuses}
        namespace = _Namespace(order, cleaner)
        try:
            for path, name in paths:
                if name:
                    namespace.export(path, devices[path], fuses[path])
                else:
                    namespace.stage(path)
            # Staged files need no directory of the node's to run in.
            if any(not name for _, name in paths):
                path = os.path.normpath(order.directory)
                namespace.provide(path)
        except OSError as error:
            raise OSError(error.errno, f"cannot show it {path[:400]!r}: {error.strerror}") from None
        namespace.close()


def _unshare() -> None:
    uid, gid = os.geteuid(), os.getegid()
    try:
        syscalls.unshare(syscalls.NEW_MOUNTS | (syscalls.NEW_USERS if uid else 0))
        if uid:
            write_file("/proc/self/setgroups", "deny")
            write_file("/proc/self/uid_map", f"{uid} {uid} 1")
            write_file("/proc/self/gid_map", f"{gid} {gid} 1")
        syscalls.mount("", "/", syscalls.RECURSIVE | syscalls.SLAVE)
    except OSError as error:
        need = "a user namespace, as its daemon is not root" if uid else "a mount namespace"
        remedy = "allow those, or run the daemon as root" if uid else "grant it CAP_SYS_ADMIN"
        raise OSError(
            errno.EPERM,
            f"`export` and `stage` need {need}, and this node refuses one ({error.strerror});"
            f" {remedy}",
        ) from None
    syscalls.prctl(syscalls.NO_NEW_PRIVILEGES, 1)


def _open_device() -> int:
    try:
        return os.open("/dev/fuse", os.O_RDWR)
    except OSError as error:
        raise OSError(
            errno.EPERM,
            f"`export` needs /dev/fuse, which this node's daemon cannot open ({error.strerror});"
            " load the fuse module and give it the device, or use `stage`",
        ) from None


class _Namespace:
    """It works in /proc/self/fd, where a descriptor's number is a path that no mount can change."""

    def __init__(self, order: Order, cleaner: _socket.socket) -> None:
        self._cleaner = cleaner
        self._user = order.credentials[:2] if order.credentials else (os.geteuid(), os.getegid())
        self._known = order.directory, *(order.environment.get(it, "") for it in _KNOWN_PLACES)
        self._opened: list[int] = []
        self._scratch = self._open(order.scratch)
        self._descriptors = self._open("/proc/self/fd")
        os.chdir(self._descriptors)
        if order.credentials:
            os.setgroups(order.credentials[2])
        if self._user[0] != os.geteuid():
            syscalls.reach_files_as(*self._user)

    def close(self) -> None:
        os.chdir("/")
        for descriptor in self._opened:
            os.close(descriptor)

    def export(self, path: str, device: int, fuse: _socket.socket) -> None:
        self.provide(path)
        helpers.await_fuse(fuse)
        options = "fd={},rootmode=40000,user_id={},group_id={},allow_other".format(
            device, *self._user
        )
        flags = syscalls.NO_SUID | syscalls.NO_DEVICES
        syscalls.mount("uemfs", str(self._open(path)), flags, "fuse.uemfs-export", options)
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, device.to_bytes(4, sys.byteorder)
        fuse.sendmsg([b"."], [rights])
        fuse.close()
        os.close(device)  # so if the FUSE process dies, calls fail and do not wait

    def stage(self, path: str) -> None:
        if not self.provide(path):
            copy, present = self._copy_of(path), self._open(path)
            if _is_directory(copy) != _is_directory(present):
                raise OSError(errno.EEXIST, "the node has another kind of file there")
            if not os.path.sameopenfile(copy, present):
                _bind(copy, present)

    def provide(self, path: str) -> bool:
        """If the node lacks the path, show the job's copy from the first missing name on."""
        parent = ""
        for name in filter(None, path.split("/")):
            place = f"{parent}/{name}"
            try:
                status = os.stat(place)
                if helpers.is_placeholder(status):  # another job's
                    raise FileNotFoundError
                if stat.S_ISDIR(status.st_mode):
                    os.stat(f"{place}/.")
            except PermissionError:
                _bind(self._copy_of(place), self._open(place))
                return True
            except FileNotFoundError:
                copy = self._copy_of(place)
                _bind(copy, self._make_room(parent or "/", name, _is_directory(copy)))
                return True
            parent = place
        return False

    def _make_room(self, directory: str, name: str, is_directory: bool) -> int:
        try:
            return self._placeholder(os.path.join(directory, name), is_directory)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
        return self._rebuild(directory, name, is_directory)

    def _placeholder(self, path: str, is_directory: bool) -> int:
        os.umask(0)
        while True:
            try:
                _make(path, is_directory, helpers.PLACEHOLDER_MODE)
                is_new = True
            except FileExistsError:
                is_new = False
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            except FileNotFoundError:
                continue
            _held.append(descriptor)
            helpers.hold_placeholder(self._cleaner, path, descriptor, is_new)
            if os.fstat(descriptor).st_nlink:
                return descriptor

    def _rebuild(self, directory: str, name: str, is_directory: bool) -> int:
        """Where the user could add nothing anyway: cover it with its own entries, and one more."""
        old = self._open(directory)
        entries = self._list(directory)
        options = "mode=755,uid={},gid={}".format(*self._user)
        syscalls.mount("uemfs", str(self._open(ANCHOR, self._scratch)), 0, "tmpfs", options)
        new = self._open(ANCHOR, self._scratch)
        for entry in entries:
            try:
                _bind_entry(entry, old, new)
            except (FileNotFoundError, PermissionError, ConnectionError):
                continue
        _make(name, is_directory, 0o555, new)
        os.chmod(str(new), 0o555)
        syscalls.mount("", str(new), syscalls.REMOUNT | syscalls.BIND | syscalls.READ_ONLY)
        syscalls.mount(str(new), str(old), syscalls.MOVE)
        if directory == "/":  # a process's root does not follow a mount
            os.chroot(str(new))
        return self._open(name, new)

    def _list(self, directory: str) -> set[str]:
        """If the user may not, only the names that the job is told: mountinfo would show all."""
        try:
            return set(os.listdir(directory))
        except PermissionError:  # as is usual for /home
            above = os.path.join(directory, "")
            inside = (it.removeprefix(above) for it in self._known if it.startswith(above))
            return {it.partition("/")[0] for it in inside} - {"", ".", ".."}

    def _copy_of(self, path: str) -> int:
        return self._open(TREE + path, self._scratch)

    def _open(self, path: str, within: int | None = None) -> int:
        self._opened.append(os.open(path, O_PATH, dir_fd=within))
        return self._opened[-1]


def _bind_entry(name: str, old: int, new: int) -> None:
    source = os.open(name, O_PATH | os.O_NOFOLLOW, dir_fd=old)
    try:
        if stat.S_ISLNK(os.fstat(source).st_mode):
            os.symlink(os.readlink("", dir_fd=source), name, dir_fd=new)
            return
        _make(name, _is_directory(source), 0o555, new)
        target = os.open(name, O_PATH, dir_fd=new)
        try:
            _bind(source, target)
        finally:
            os.close(target)
    finally:
        os.close(source)


def _make(path: str, is_directory: bool, mode: int, within: int | None = None) -> None:
    if is_directory:
        os.mkdir(path, mode, dir_fd=within)
    else:
        os.mknod(path, stat.S_IFREG | mode, dir_fd=within)


def _bind(source: int, target: int) -> None:
    syscalls.mount(str(source), str(target), syscalls.BIND | syscalls.RECURSIVE)


def _is_directory(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)
