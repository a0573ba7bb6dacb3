"""Where the lenders that are attached to this server meet their borrowers, and the verb `borrow`.

A lender may be able to reach this server alone, so it is never called: it reads its questions
from a file. Nothing is stored. After a restart it opens that file again.
"""

import asyncio
import errno
import itertools
import secrets
import time

import msgspec

from uemfs.export import wire
from uemfs.jobs.job import HomeJob
from uemfs.jobs.settings import MAX_PATH_BYTES, require_edit_left, require_no_command
from uemfs.model import events
from uemfs.model.commands import Command
from uemfs.model.loan import MAX_LOANS, MAX_PATHS, Loan, is_plain
from uemfs.peer.concurrency import Changes, patiently
from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.loans import AskLender

SILENCE_S = 30.0
RETURN_S = 5.0  # after this daemon's start, for the lenders of the last one


class Lender:
    def __init__(self) -> None:
        self._numbers = itertools.count(secrets.randbits(62))  # a late answer fits no new question
        self._unread: dict[int, bytes] = {}
        self._answers: dict[int, asyncio.Future[bytes | OSError]] = {}
        self._changes = Changes()
        self._is_silent = False
        self._answered = 0

    async def ask(self, question: bytes) -> bytes:
        if self._is_silent:
            raise _silent()
        number = next(self._numbers)
        self._unread[number] = question
        self._answers[number] = asyncio.get_running_loop().create_future()
        reply = self._answers[number]
        self._changes.notify()
        try:
            while not reply.done():  # one that answers others is only slow
                answered = self._answered
                await asyncio.wait([reply], timeout=SILENCE_S)
                if not reply.done() and answered == self._answered:
                    self._is_silent = True
                    raise _silent()
        finally:
            self._unread.pop(number, None)
            del self._answers[number]
        if isinstance(answer := reply.result(), OSError):
            raise answer
        return answer

    async def read(self, count: int) -> bytes:
        self._is_silent = False
        await self._changes.until(lambda: self._unread)
        number = next(iter(self._unread))
        if wire.REQUEST_HEADER.size + len(self._unread[number]) > count:
            raise OSError(errno.EINVAL, "a question must be read whole; ask for 1 MiB")
        return wire.REQUEST_HEADER.pack(number) + self._unread.pop(number)

    def write(self, data: bytes) -> None:
        if len(data) < wire.REPLY_HEADER.size:
            raise OSError(errno.EINVAL, "an answer begins with its question's number and an errno")
        self._is_silent, self._answered = False, self._answered + 1
        (number, failure), body = (
            wire.REPLY_HEADER.unpack_from(data),
            data[wire.REPLY_HEADER.size :],
        )
        if (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(OSError(failure, body.decode(errors="replace")) if failure else body)

    def leave(self) -> None:
        for answer in self._answers.values():
            if not answer.done():  # it may be back in a moment, and else the next try says so
                answer.set_result(OSError(errno.EHOSTDOWN, "the lender's connection has ended"))


class Desk:
    """A loan is found by its user as well as its token, so not even an admin gets at another's."""

    def __init__(self, mesh: Mesh) -> None:
        self._lenders: dict[tuple[str, str], Lender] = {}
        self._changes = Changes()
        self._patient_until = time.monotonic() + RETURN_S
        mesh.serve(AskLender, self._ask)

    @property
    def users(self) -> set[str]:
        """Those who lend files through this server."""
        return {user for user, _ in self._lenders}

    def arrive(self, user: str, token: str) -> Lender:
        lender = self._lenders[user, token] = Lender()
        self._changes.notify()
        return lender

    def leave(self, user: str, token: str, lender: Lender) -> None:
        lender.leave()
        if self._lenders.get((user, token)) is lender:
            del self._lenders[user, token]

    async def _ask(self, request: AskLender, origin: Origin) -> bytes:
        key, left_s = (origin.caller.user, request.token), self._patient_until - time.monotonic()
        if not await self._changes.until(lambda: key in self._lenders, left_s):
            raise OSError(errno.ENOTCONN, "the program that lent the files has disconnected")
        return await self._lenders[key].ask(request.question)


async def borrow(job: HomeJob, command: Command) -> None:
    """What a client makes of `export` and `stage`, once it is ready to serve the files."""
    if command.verb != "borrow":
        raise OSError(
            errno.EOPNOTSUPP,
            f"`{command.verb}` needs a client that serves the files: `uem mount`, `uem run`,"
            " `uem write` or the Python API",
        )
    require_edit_left(job)
    require_no_command(job, "export` or `stage")
    (name,) = command.words
    token, _, server = name.partition("@")
    claim = AskLender(token, wire.CLAIM + job.id.encode())
    answer = await patiently(lambda: job.context.mesh.call(server, claim, job.owner))
    verb, *paths = answer.split(b"\0")
    are_paths = all(is_plain(it) and len(it) < MAX_PATH_BYTES for it in paths)
    if verb not in (b"export", b"stage") or not (are_paths and 0 < len(paths) <= MAX_PATHS):
        raise OSError(errno.EINVAL, f"a loan has from 1 to {MAX_PATHS} plain, absolute paths")
    require_no_command(job, verb.decode())  # one may have come meanwhile
    new = Loan("export" if verb == b"export" else "stage", name, tuple(paths))
    settings = job.state.settings
    kept = [it for it in settings.loans if (it.verb, it.paths) != (new.verb, new.paths)]
    if len(kept) >= MAX_LOANS:
        raise OSError(
            errno.E2BIG,
            f"a job takes {MAX_LOANS} `export` and `stage` commands; one `stage` takes many paths",
        )
    job.record(events.Configured(msgspec.structs.replace(settings, loans=(*kept, new))))


def _silent() -> OSError:
    return OSError(
        errno.ETIMEDOUT, f"the program that lent the files has not answered for {SILENCE_S:g} s"
    )
