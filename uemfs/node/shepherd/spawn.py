"""`posix_spawn` into a new session, straight from the C library if need be.

A Python that was built against a glibc before 2.26, as conda-forge's is, refuses `setsid` even
where the library that it runs on has it.
"""

import ctypes
import os

_SETSIGMASK, _SETSID = 0x08, 0x80
_Opaque = ctypes.c_long * 128  # more than any C library's attributes, actions or set of signals

_libc = ctypes.CDLL(None)
_spawn = _libc.posix_spawn
_add_dup2 = _libc.posix_spawn_file_actions_adddup2
_Pid = ctypes.c_int * 1

_attributes, _actions, _mask = _Opaque(), _Opaque(), _Opaque()
_libc.posix_spawnattr_init(_attributes)
_HAS_SESSIONS = not _libc.posix_spawnattr_setflags(_attributes, _SETSIGMASK | _SETSID)
# A new type of array takes longer to make than all the rest, so the usual size is ready.
_USUAL_WORDS = 256
_UsualWords = ctypes.c_char_p * _USUAL_WORDS


def spawn(
    program: str,
    argv: "tuple[str, ...]",
    environment: dict[str, str],
    descriptors: dict[int, int],
    blocked: "tuple[int, ...]" = (),
) -> int:
    """`descriptors` has ours by the numbers that the program is to have."""
    actions = [(os.POSIX_SPAWN_DUP2, ours, number) for number, ours in descriptors.items()]
    try:
        return os.posix_spawn(
            program, argv, environment, file_actions=actions, setsid=True, setsigmask=blocked
        )
    except NotImplementedError:
        _libc.sigemptyset(_mask)
        for number in blocked:
            _libc.sigaddset(_mask, number)
        _libc.posix_spawnattr_setsigmask(_attributes, _mask)
        return _through_libc(program, argv, environment, descriptors)


def _through_libc(
    program: str, argv: "tuple[str, ...]", environment: dict[str, str], descriptors: dict[int, int]
) -> int:
    """It takes 0.3 ms longer, in page faults."""
    if not _HAS_SESSIONS:
        raise NotImplementedError("this machine's C library is older than glibc 2.26")
    if any("=" in name[1:] or not name for name in environment):
        raise ValueError("illegal environment variable name")
    arguments, variables = _words(argv), _words([*map("=".join, environment.items())])
    pid = _Pid()
    _check(_libc.posix_spawn_file_actions_init(_actions))
    try:
        for number, descriptor in descriptors.items():
            _check(_add_dup2(_actions, descriptor, number))
        _check(_spawn(pid, os.fsencode(program), _actions, _attributes, arguments, variables))
    finally:
        _libc.posix_spawn_file_actions_destroy(_actions)
    return int(pid[0])


def _words(texts: "tuple[str, ...] | list[str]") -> "ctypes.Array[ctypes.c_char_p]":
    count = len(texts)
    words = os.fsencode("\0".join(texts)).split(b"\0") if count else []
    if len(words) != count:
        raise ValueError("embedded null byte")
    array = (_UsualWords if count < _USUAL_WORDS else ctypes.c_char_p * (count + 1))()
    array[:count] = words  # type: ignore[assignment]
    return array


def _check(number: int) -> None:
    if number:
        raise OSError(number, os.strerror(number))
