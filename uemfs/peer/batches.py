"""How much of a long answer goes into one message."""

from collections.abc import Iterable

BATCH_BYTES = 1 << 20  # and the item that passes it
BATCH_ITEMS = 1000


def first_lines(lines: Iterable[bytes]) -> list[bytes]:
    """As many as make a batch; at least one, if there are any."""
    batch, size = [], 0
    for line in lines:
        batch.append(line)
        size += len(line)
        if size >= BATCH_BYTES or len(batch) >= BATCH_ITEMS:
            break
    return batch
