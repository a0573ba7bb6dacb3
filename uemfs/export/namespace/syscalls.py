"""The system calls that Python lacks."""

import ctypes
import os

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
READ_ONLY, NO_SUID, NO_DEVICES, REMOUNT = 1, 2, 4, 32
BIND, MOVE, RECURSIVE, SLAVE = 1 << 12, 1 << 13, 1 << 14, 1 << 19
SUBREAPER, NO_NEW_PRIVILEGES = 36, 38

_CAPABILITIES_V3 = 0x20080522
_KEPT = 1 << 6 | 1 << 7 | 1 << 18 | 1 << 21  # SETGID, SETUID, SYS_CHROOT and SYS_ADMIN

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (*[ctypes.c_char_p] * 3, ctypes.c_ulong, ctypes.c_char_p)
_libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    _check(_libc.mount(source.encode(), target.encode(), kind.encode(), flags, options.encode()))


def prctl(option: int, value: int) -> None:
    _check(_libc.prctl(option, value, 0, 0, 0))


def reach_files_as(uid: int, gid: int) -> None:
    """Root keeps only the rights to mount and to become the user.

    A change of ids alone would leave it that of following the links in any /proc/PID.
    """
    _libc.setfsgid(ctypes.c_uint(gid))
    _libc.setfsuid(ctypes.c_uint(uid))
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, sets))
    sets[0], sets[3] = sets[0] & _KEPT, 0  # the two halves of the effective set
    _check(_libc.capset(header, sets))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
