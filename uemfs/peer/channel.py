"""Calls and notes over one link. A call is addressed to any number of servers at once."""

import asyncio
import errno
import itertools
from collections.abc import Awaitable, Callable

import msgspec

from uemfs.peer.concurrency import Tasks
from uemfs.peer.link import Link
from uemfs.peer.requests import Caller

MAX_CALLS_IN_FLIGHT = 500_000

encode = msgspec.msgpack.Encoder().encode


class Envelope(msgspec.Struct, array_like=True):
    to: list[str]
    source: str
    caller: Caller
    kind: str
    body: msgspec.Raw  # servers on the way pass it on unread


class Answers(msgspec.Struct, array_like=True):
    results: dict[str, msgspec.Raw] = {}
    failures: dict[str, tuple[int, str]] = {}

    def fail(self, name: str, error: OSError) -> None:
        sentence = (error.strerror or str(error)).encode(errors="backslashreplace").decode()
        self.failures[name] = (error.errno or errno.EIO, sentence)


class _Call(msgspec.Struct, array_like=True, tag=0):
    number: int
    envelope: Envelope


class _Reply(msgspec.Struct, array_like=True, tag=1):
    number: int
    answers: Answers


class _Cancel(msgspec.Struct, array_like=True, tag=2):
    number: int


class _Note(msgspec.Struct, array_like=True, tag=3):
    kind: str
    body: msgspec.Raw


_decode = msgspec.msgpack.Decoder(_Call | _Reply | _Cancel | _Note).decode


def note_frame(note: msgspec.Struct) -> bytes:
    return encode(_Note(type(note).__name__, msgspec.Raw(encode(note))))


class Channel:
    def __init__(
        self,
        link: Link,
        on_call: Callable[["Channel", Envelope], Awaitable[Answers]],
        on_note: Callable[["Channel", str, msgspec.Raw], None],
    ) -> None:
        self.link = link
        self._on_call, self._on_note = on_call, on_note
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Answers | None]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        link.on_frame = self._receive
        link.on_close.append(self._closed)

    @property
    def name(self) -> str:
        return self.link.identity.name

    @property
    def is_busy(self) -> bool:
        return bool(self._asked or self._serving)

    def tell(self, note: msgspec.Struct) -> None:
        self.link.send(note_frame(note))

    async def ask(self, envelope: Envelope) -> Answers:
        """An answer or a failure for each addressee. Cancelling it cancels the work at each."""
        answers = None if self.link.closed else await self._exchange(envelope)
        if answers is None:
            answers = Answers()
            for name in envelope.to:
                answers.fail(name, OSError(errno.EHOSTDOWN, f"{self.name} does not answer"))
        return answers

    async def _exchange(self, envelope: Envelope) -> Answers | None:
        number = next(self._numbers)
        self._asked[number] = asyncio.get_running_loop().create_future()
        self.link.send(encode(_Call(number, envelope)))
        try:
            return await self._asked[number]
        except asyncio.CancelledError:
            self.link.send(encode(_Cancel(number)))
            raise
        finally:
            del self._asked[number]

    def _receive(self, frame: memoryview) -> None:
        match _decode(frame):
            case _Reply(number, answers):
                if (reply := self._asked.get(number)) and not reply.done():
                    reply.set_result(answers)
            case _Call() if len(self._serving) >= MAX_CALLS_IN_FLIGHT:
                self.link.close("it has too many calls in flight")
            case _Call(number, envelope):
                task = self._serving[number] = self._tasks.start(self._serve(number, envelope))
                task.add_done_callback(lambda _: self._serving.pop(number, None))
            case _Cancel(number):
                if number in self._serving:
                    self._serving[number].cancel()
            case _Note(kind, body):
                self._on_note(self, kind, body)

    async def _serve(self, number: int, envelope: Envelope) -> None:
        self.link.send(encode(_Reply(number, await self._on_call(self, envelope))))

    def _closed(self) -> None:
        self._tasks.cancel()
        for reply in self._asked.values():
            if not reply.done():
                reply.set_result(None)
