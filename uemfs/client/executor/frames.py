"""Pickles on a byte stream, each after its length."""

from collections.abc import Iterable, Iterator

_LENGTH_BYTES = 8
_IMPOSSIBLE_LENGTH = 1 << 48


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
