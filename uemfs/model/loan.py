"""Files that a job's caller lends to it. This is stored: add fields with defaults."""

from typing import Literal

import msgspec

MAX_LOANS = 16  # of one job
MAX_PATHS = 4096  # of one loan


class Loan(msgspec.Struct, frozen=True):
    verb: Literal["export", "stage"]
    name: str  # TOKEN@SERVER, where SERVER is the one that the lender is attached to
    paths: tuple[bytes, ...]  # at which the job sees the files


def is_plain(path: bytes) -> bool:
    """Whether it is absolute, is not the root, and takes no detours."""
    first, *names = path.split(b"/")
    return not first and bool(names) and b"\0" not in path and not {b"", b".", b".."} & set(names)
