"""One `export` or `stage` of a job. This is stored: add fields with defaults."""

from typing import Literal

import msgspec

MAX_EXPORTS = 16  # of one job
MAX_PATHS = 4096  # of one `stage`


class Export(msgspec.Struct, frozen=True):
    verb: Literal["export", "stage"]
    name: str  # TOKEN@SERVER, where SERVER is the daemon that the export server is attached to
    paths: tuple[bytes, ...]  # at which the job sees the files


def is_plain(path: bytes) -> bool:
    """Whether it is absolute, is not the root, and takes no detours."""
    first, *names = path.split(b"/")
    return not first and bool(names) and b"\0" not in path and not {b"", b".", b".."} & set(names)
