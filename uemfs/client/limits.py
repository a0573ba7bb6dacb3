"""The resource limits that a process passes on to its jobs."""

import os

_NAMES = {
    b"Max cpu time": "cpu",
    b"Max file size": "fsize",
    b"Max data size": "data",
    b"Max stack size": "stack",
    b"Max core file size": "core",
    b"Max resident set": "rss",
    b"Max processes": "nproc",
    b"Max open files": "nofile",
    b"Max locked memory": "memlock",
    b"Max address space": "as",
    b"Max pending signals": "sigpending",
    b"Max msgqueue size": "msgqueue",
    b"Max nice priority": "nice",
    b"Max realtime priority": "rtprio",
    b"Max realtime timeout": "rttime",
}
_LABEL_BYTES = 25
_ALWAYS = ("stack", "core", "nofile")
_READ_BYTES = 1 << 12
_MAX_KNOWN = 256

_known: dict[tuple[bytes, int], str] = {}  # looking for the login costs more than all the rest


def passed_on(pid: int | str, uid: int) -> str:
    """Its soft limits, as a value for `UEM_ULIMIT`.

    A limit that has been at its maximum since the login is left out. It is there to
    protect this host, as a login node's CPU time is, and says nothing of what a job needs.
    """
    table = _read(pid, "limits")
    if (text := _known.get((table, uid))) is None:
        login = _parsed(_login_table(pid, uid) or table)
        text = ",".join(
            f"{name}={soft}"
            for name, (soft, hard) in _parsed(table).items()
            if name in _ALWAYS or soft == "unlimited" or not soft == hard == login[name][1]
        )
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        _known[table, uid] = text
    return text


def _login_table(pid: int | str, uid: int) -> bytes:
    """That of its oldest ancestor of the same user, short of init. Empty if that is hidden."""
    oldest = pid
    try:
        parent = _field(_read(pid, "status"), b"PPid")
        while parent > 1 and _field(status := _read(parent, "status"), b"Uid") == uid:
            oldest, parent = parent, _field(status, b"PPid")
    except OSError:
        pass  # `hidepid`, or it has just ended
    try:
        return _read(oldest, "limits")
    except OSError:
        return b""


def _parsed(table: bytes) -> dict[str, list[str]]:
    """The soft and the hard value of each."""
    rows = ((line[:_LABEL_BYTES].rstrip(), line[_LABEL_BYTES:]) for line in table.splitlines())
    return {_NAMES[label]: rest.decode().split()[:2] for label, rest in rows if label in _NAMES}


def _field(status: bytes, key: bytes) -> int:
    return int(status.partition(b"\n%s:" % key)[2].split(None, 1)[0])


def _read(pid: int | str, name: str) -> bytes:
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(descriptor, _READ_BYTES)
    finally:
        os.close(descriptor)
