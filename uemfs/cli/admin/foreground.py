"""Running the COMMAND of `uem up`, and passing signals on to it."""

import errno
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from uemfs.cli import signals
from uemfs.daemon.local.directory import ClusterDirectory, make_directory
from uemfs.daemon.local.processes import UEM
from uemfs.node.shepherd import programs

GRACE_S = 3

_SI_KERNEL = 0x80  # the signal came from the terminal


def path_with_uem(directory: ClusterDirectory) -> str:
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
    """The command's exit status, or minus the signal to die by. Signals pass from then on."""
    os.environ.pop("UEM_ROOT", None)  # it may be an outer cluster's
    os.environ.update(variables)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    awaited = {signal.SIGCHLD, *signals.not_ignored([*signals.FATAL, signal.SIGTSTP])}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    signals.ignore_fatal()
    program, argv, search_path = "", tuple(command), os.environ.get("PATH", os.defpath)
    try:
        program = programs.find(command[0], search_path)
        pid = _spawn(program, argv, search_path, mask)
    except OSError as error:
        cause = programs.why_refused(program, error.errno or 0) if program else ""
        print(f"uem up: cannot run {command[0]!r}: {cause or error.strerror}", file=sys.stderr)
        return 127 if error.errno == errno.ENOENT and not program else 126
    else:
        status = _wait_passing_signals(pid, awaited)
        if status in programs.SUSPECT_STATUSES and (why := programs.why_failed(argv, search_path)):
            print(f"uem up: {why}", file=sys.stderr)
        return status
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _spawn(program: str, argv: tuple[str, ...], search_path: str, mask: Iterable[int]) -> int:
    def spawn(path: str, words: tuple[str, ...]) -> int:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        return os.posix_spawn(path, words, os.environ, setsigmask=mask, setsigdef=ignored_by_python)

    return programs.start(program, argv, search_path, spawn)


def _wait_passing_signals(pid: int, awaited: set[signal.Signals]) -> int:
    escalation: list[int] = []  # an interactive shell ignores TERM, but not HUP
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 or -code in (*signals.FATAL, signal.SIGPIPE) else 128 - code
        got = signal.sigtimedwait(awaited, GRACE_S) if escalation else signal.sigwaitinfo(awaited)
        with suppress(PermissionError):  # the command may be setuid
            if got is None:
                os.kill(pid, escalation.pop(0))
            elif got.si_signo in (signal.SIGTERM, signal.SIGHUP):
                escalation = escalation or [signal.SIGHUP, signal.SIGKILL]
                os.kill(pid, got.si_signo)
            elif got.si_signo == signal.SIGTSTP:
                _suspend(pid, got.si_code == _SI_KERNEL)
            elif got.si_signo != signal.SIGCHLD and got.si_code != _SI_KERNEL:
                os.kill(pid, got.si_signo)


def _suspend(pid: int, is_from_terminal: bool) -> None:
    if not is_from_terminal:
        os.kill(pid, signal.SIGTSTP)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
    signals.stop_self()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.kill(pid, signal.SIGCONT)
