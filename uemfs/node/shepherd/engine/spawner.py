"""Starting a slot's tasks and hearing of their ends, straight through the C library.

`os.posix_spawn` would encode the whole environment again for each task, and a signal handler
costs several system calls more than a signalfd. For a short task both count.
"""

import ctypes
import os

from ..system import signal

_SETPGROUP, _SETSIGDEF, _SETSIGMASK = 0x02, 0x04, 0x08
_Opaque = ctypes.c_long * 128  # more than any C library's attributes, actions or set of signals
_TASK = b"UEM_TASK"

_libc = ctypes.CDLL(None, use_errno=True)
_spawn = _libc.posix_spawnp


class TaskSpawner:
    """Each task gets this environment, a process group of its own, and no signal blocked."""

    def __init__(self, environment: dict[bytes, bytes]) -> None:
        others = [b"%s=%s" % pair for pair in environment.items() if pair[0] != _TASK]
        self._variables = (ctypes.c_char_p * (len(others) + 2))(None, *others)
        self._pid = (ctypes.c_int * 1)()
        self._actions: dict[tuple[int, int], object] = {}  # pipes mostly get the same numbers
        self._arrays: dict[int, type] = {}  # a type is slow to make, and ctypes may not keep it
        self._attributes, none, every = _Opaque(), _Opaque(), _Opaque()
        _libc.sigemptyset(none)
        _libc.sigfillset(every)
        _check(_libc.posix_spawnattr_init(self._attributes))
        _check(_libc.posix_spawnattr_setsigmask(self._attributes, none))
        # Or else glibc asks for each signal's handler before it resets it.
        _check(_libc.posix_spawnattr_setsigdefault(self._attributes, every))
        flags = _SETPGROUP | _SETSIGDEF | _SETSIGMASK
        _check(_libc.posix_spawnattr_setflags(self._attributes, flags))

    def spawn(self, words: list[bytes], task: bytes, outputs: tuple[int, int]) -> int:
        self._variables[0] = b"%s=%s" % (_TASK, task)
        if (kind := self._arrays.get(len(words))) is None:
            kind = self._arrays[len(words)] = ctypes.c_char_p * (len(words) + 1)
        arguments = kind(*words)
        actions = self._actions.get(outputs) or self._redirecting(outputs)
        _check(_spawn(self._pid, words[0], actions, self._attributes, arguments, self._variables))
        return int(self._pid[0])

    def _redirecting(self, outputs: tuple[int, int]) -> object:
        actions = _Opaque()
        _check(_libc.posix_spawn_file_actions_init(actions))
        for number, descriptor in enumerate(outputs, 1):
            _check(_libc.posix_spawn_file_actions_adddup2(actions, descriptor, number))
        self._actions[outputs] = actions
        return actions


def child_signals() -> int:
    """A descriptor that is readable while SIGCHLD is pending, which stays blocked."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGCHLD,))
    mask = _Opaque()
    _libc.sigaddset(mask, signal.SIGCHLD)
    if (descriptor := _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
        _check(ctypes.get_errno())
    return int(descriptor)


def _check(number: int) -> None:
    if number:
        raise OSError(number, os.strerror(number))
