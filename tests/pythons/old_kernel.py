"""A stand-in for Linux 4.18: `old_kernel.py COMMAND...` runs it with no later system call.

A seccomp filter answers those with ENOSYS. Flags, /proc and cgroups stay this kernel's.
"""

import ctypes
import errno
import os
import struct
import sys

FIRST_LATER_CALL = 424  # pidfd_send_signal, of Linux 5.1, on every usual architecture

_LOAD, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x35, 0x06
_ERRNO, _ALLOW = 0x50000, 0x7FFF0000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_FILTER = (
    (_LOAD, 0, 0, 0),  # the call's number
    (_JUMP_IF_AT_LEAST, 0, 1, FIRST_LATER_CALL),
    (_RETURN, 0, 0, _ERRNO | errno.ENOSYS),
    (_RETURN, 0, 0, _ALLOW),
)

if __name__ == "__main__":
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl.argtypes = (ctypes.c_int, *[ctypes.c_ulong] * 4)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in _FILTER))
    program = ctypes.create_string_buffer(struct.pack("HP", len(_FILTER), ctypes.addressof(code)))
    if os.geteuid():
        libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program), 0, 0)
    if libc.syscall(FIRST_LATER_CALL, -1, 0, 0, 0) != -1 or ctypes.get_errno() != errno.ENOSYS:
        sys.exit("the filter is not in force")
    os.execvp(sys.argv[1], sys.argv[1:])
