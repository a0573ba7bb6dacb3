"""Commanding and following all the jobs that satisfy some terms."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from uemfs.client.files import SessionFile
from uemfs.client.job import after
from uemfs.client.session import Session
from uemfs.client.text import Word, command, join

if TYPE_CHECKING:
    from uemfs.client.files import Interrupted


def command_all(session: Session, terms: str, *words: Word) -> None:
    terms = _own(session, terms)
    try:
        session.write_file(_path(terms, "ctl"), command(*words))
    except FileNotFoundError as error:
        if "reached nothing" not in str(error.strerror):
            raise
        raise OSError(errno.ENOENT, f"no job satisfies {terms}; see `uem ps --all`") from None


def wait_for_all(session: Session, terms: str, timeout_s: float | None) -> int:
    late = None if timeout_s is None else after(timeout_s)
    try:
        return read_wait(session, terms, late)
    except InterruptedError:
        fault = f"the jobs of {terms} have not all ended after {timeout_s:g} s"
        raise OSError(errno.ETIMEDOUT, fault) from None


def read_wait(session: Session, terms: str, interrupted: "Interrupted") -> int:
    with _open(session, terms, "wait") as file:
        return int(file.read(0, file.max_io, interrupted))


def events_of_all(session: Session, terms: str) -> Iterator[dict[str, Any]]:
    with _open(session, terms, "events") as file:
        rest = b""
        for chunk in file.chunks():
            *lines, rest = (rest + chunk).split(b"\n")
            yield from map(json.loads, lines)


def awaited(session: Session, terms: str) -> str:
    """The whole query of a wait. A job that waited for itself would never end."""
    job = os.environ.get("UEM_JOB")
    return join(_own(session, terms), f"id!={job}" if job else "")


def check_terms(terms: str) -> None:
    """A bare word would match any tag's key or value, which is too much to act on."""
    for name in join(terms).split("/"):
        if "=" not in name and "~" not in name:
            fault = f"{name!r} is not a job id, which is SERVER.NUMBER, nor a term with = or ~"
            raise OSError(errno.EINVAL, fault + f"; did you mean name={name}?" * bool(name))


def _own(session: Session, terms: str) -> str:
    check_terms(terms)
    if any(name.startswith(("user=", "user~")) for name in terms.lower().split("/")):
        return join(terms)
    try:
        user = session.read_file("user").decode().strip()
    except FileNotFoundError:
        raise _too_old("say who you are; add user=NAME") from None
    return join(terms, f"user={user}")


def _open(session: Session, terms: str, name: str) -> SessionFile:
    path = _path(awaited(session, terms), name)
    if stat.S_ISDIR(session.stat(path)[0]):  # it was taken for a term
        raise _too_old("follow a set of jobs; upgrade it, or give their ids")
    return session.open(path, os.O_RDONLY, insist=True)


def _path(terms: str, name: str) -> str:
    return join("proc/.query/kind=job", terms, name)


def _too_old(task: str) -> OSError:
    return OSError(errno.EOPNOTSUPP, f"the server is of an older release, and cannot {task}")
