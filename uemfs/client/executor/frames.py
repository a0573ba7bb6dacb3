"""Pickles on a byte stream, each after its length."""

import os
from collections.abc import Iterable, Iterator

_LENGTH_BYTES = 8
_IMPOSSIBLE_LENGTH = 1 << 48
_MARK_BYTES = 16
_PICKLE_END = b"."


def frame(body: bytes) -> bytes:
    return len(body).to_bytes(_LENGTH_BYTES) + body


def bodies(chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
    """The frames that each chunk completes."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        whole = []
        while len(held) >= (end := _LENGTH_BYTES + int.from_bytes(held[:_LENGTH_BYTES])):
            whole.append(bytes(held[_LENGTH_BYTES:end]))
            del held[:end]
        yield whole
        if end > _IMPOSSIBLE_LENGTH:
            raise ValueError(f"another program wrote {bytes(held[:80])!r} among its answers")


def new_mark() -> bytes:
    """Bytes that no frame holds, and that cannot begin in the last bytes of a whole one."""
    return os.urandom(_MARK_BYTES).replace(_PICKLE_END, b"-")


class MarkedStream:
    """A stream of frames, any of which a mark may cut short."""

    def __init__(self, chunks: Iterator[bytes], mark: bytes) -> None:
        self.held = b""  # read, and not yet passed on
        self.has_ended = False
        self._chunks, self._mark = chunks, mark

    def until_mark(self) -> Iterator[bytes]:
        while self._mark not in self.held:
            sure = len(self.held) if self.held.endswith(_PICKLE_END) else -len(self._mark)
            passed, self.held = self.held[:sure], self.held[sure:]
            if passed:
                yield passed
            if (chunk := next(self._chunks, None)) is None:
                self.has_ended = True
                break
            self.held += chunk
        passed, _, self.held = self.held.partition(self._mark)
        yield passed
