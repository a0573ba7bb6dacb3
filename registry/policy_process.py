"""A process of its own for policies that are not built in, since one may hang or crash."""

import asyncio
import contextlib
import os
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from uemfs import interpreter

CALL_TIMEOUT_S = 2.0
START_TIMEOUT_S = 20.0  # for a call that may have modules to import

_LENGTH = struct.Struct("<Q")

T = TypeVar("T")


class PolicyFault(Exception):
    """The policy raised, hung or died."""


class PolicyProcess:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()

    async def call(
        self, function: Callable[..., T], *arguments: object, timeout_s: float = CALL_TIMEOUT_S
    ) -> T:
        # Shielded, so that a caller who gives up leaves no answer for the next one to find.
        call = asyncio.ensure_future(self._call(pickle.dumps((function, arguments)), timeout_s))
        succeeded, result = await asyncio.shield(call)
        if not succeeded:
            raise PolicyFault(result)
        return result  # type: ignore[no-any-return]

    async def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _call(self, question: bytes, timeout_s: float) -> tuple[bool, Any]:
        async with self._turn:
            if not self._process:
                timeout_s += START_TIMEOUT_S
                pipe = asyncio.subprocess.PIPE
                command = await asyncio.to_thread(interpreter.command, __name__)
                self._process = await asyncio.create_subprocess_exec(
                    *command, stdin=pipe, stdout=pipe
                )
            questions, answers = self._process.stdin, self._process.stdout
            assert questions and answers
            try:
                async with asyncio.timeout(timeout_s):
                    questions.write(_LENGTH.pack(len(question)) + question)
                    (length,) = _LENGTH.unpack(await answers.readexactly(_LENGTH.size))
                    return pickle.loads(await answers.readexactly(length))  # type: ignore[no-any-return]
            except TimeoutError:
                fault = f"it did not answer within {timeout_s:g} s"
            except (asyncio.IncompleteReadError, OSError, RuntimeError):
                fault = "its process died"
            await self.close()
            return False, fault


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a policy prints goes to the log
    while header := sys.stdin.buffer.read(_LENGTH.size):
        try:
            function, arguments = pickle.loads(sys.stdin.buffer.read(*_LENGTH.unpack(header)))
            answer = pickle.dumps((True, function(*arguments)))
        except Exception as error:
            said = str(error) if type(error) is ValueError else repr(error)
            answer = pickle.dumps((False, said))
        answers.write(_LENGTH.pack(len(answer)) + answer)
        answers.flush()


if __name__ == "__main__":
    _serve()
