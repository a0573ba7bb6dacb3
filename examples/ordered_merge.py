"""A record module: at each fan-in, merge sorted streams into one that is sorted, as `sort -m` does.

    LC_ALL=C uem push --records examples/ordered_merge.py -c 'cat words |< sort >| uniq -c'

Lines are compared byte by byte, which is the order of `sort` in the C locale.
"""

import heapq
from collections.abc import Iterator


def merge(streams: list[Iterator[bytes]]) -> Iterator[bytes]:
    return heapq.merge(*streams, key=lambda record: record[:-1])
