"""Running the COMMAND of `uem up`, and what signals mean before, during and after it."""

import errno
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from uemfs.daemon.local.directory import Directory, make_directory
from uemfs.daemon.local.processes import UEM

GRACE_S = 3

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_SI_KERNEL = 0x80  # the signal came from the terminal


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """The first signal raises SystemExit. Later ones are ignored, so that cleaning up ends."""

    def leave(number: int, _: object) -> None:
        ignore_signals()
        raise SystemExit(128 + number)

    before = {number: signal.signal(number, leave) for number in _heeded()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def ignore_signals() -> None:
    for number in _heeded():
        signal.signal(number, lambda *_: None)  # children would inherit SIG_IGN


@contextmanager
def guarded(*arguments: str | Path) -> Iterator[None]:
    """Have that `uem` command clear up if this process is killed outright."""
    script = 'trap "" TERM; read -r released || { trap - TERM; exec "$@"; }'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "sh", *UEM, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    ) as guard:
        try:
            yield
        finally:
            guard.communicate(b"\n")


def path_with_uem(directory: Directory) -> str:
    """PATH, such that `uem` is this one. Its whole directory would bring other programs along."""
    path, script = os.environ.get("PATH", os.defpath), Path(sys.argv[0]).absolute()
    found = shutil.which("uem")
    if found and os.path.isabs(found) and Path(found).resolve() == script.resolve():
        return path
    link = directory.path / ".bin" / "uem"
    make_directory(link.parent)
    link.unlink(missing_ok=True)
    if script.name == "uem":
        link.symlink_to(script)
    else:
        link.write_text(f'#!/bin/sh\nexec {shlex.join(UEM)} "$@"\n')
        link.chmod(0o755)
    return f"{link.parent}{os.pathsep}{path}"


def run(command: list[str], variables: Mapping[str, str]) -> int:
    """The command's exit status, as a shell gives it. Signals are ignored from then on."""
    os.environ.pop("UEM_ROOT", None)  # it may be an outer cluster's
    os.environ.update(variables)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = {signal.SIGCHLD, *_heeded()}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ignore_signals()
    try:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        pid = os.posix_spawnp(
            command[0], command, os.environ, setsigmask=mask, setsigdef=ignored_by_python
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", errno.ENOENT)  # an empty name is a ValueError
        cause = os.strerror(number)
        if number == errno.EACCES and _lacks_x(command[0]):
            cause = "it is not executable; `chmod +x` makes it so"
        print(f"uem up: cannot run {command[0]!r}: {cause}", file=sys.stderr)
        return 127 if number == errno.ENOENT else 126
    else:
        return _attend(pid, awaited)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _lacks_x(program: str) -> bool:
    path = shutil.which(program, os.F_OK)
    return bool(path and not os.stat(path).st_mode & stat.S_IXUSR)


def _attend(pid: int, awaited: set[signal.Signals]) -> int:
    escalation: list[int] = []  # an interactive shell ignores TERM, but not HUP
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        got = signal.sigtimedwait(awaited, GRACE_S) if escalation else signal.sigwaitinfo(awaited)
        with suppress(PermissionError):  # the command may be setuid
            if got is None:
                os.kill(pid, escalation.pop(0))
            elif got.si_signo in (signal.SIGTERM, signal.SIGHUP):
                escalation = escalation or [signal.SIGHUP, signal.SIGKILL]
                os.kill(pid, got.si_signo)
            elif got.si_signo != signal.SIGCHLD and got.si_code != _SI_KERNEL:
                os.kill(pid, got.si_signo)


def _heeded() -> list[signal.Signals]:
    """What was ignored when we started, as under nohup, stays ignored."""
    return [number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN]
