"""What both kinds of splice check of their ends."""

import errno

from msgspec.structs import replace

from uemfs.model.job import JobState
from uemfs.model.splice import End

MAX_SPLICES = 4096


def resolved(state: JobState, end: End) -> tuple[End, int]:
    """With the rank of a lone member filled in; and how many members it stands for."""
    size = state.planned_size
    if end.rank is not None and end.rank >= size:
        raise OSError(errno.ENOENT, f"{state.id} has no member {end.rank}")
    if end.rank is None and size > 1:
        return end, size
    return replace(end, rank=end.rank or 0), 1


def check_descriptor(state: JobState, end: End) -> None:
    if any(it.overlaps(end) for it in state.spliced_ends):
        raise OSError(errno.EBUSY, f"{end} is spliced already; a descriptor takes one splice")
    if len(state.spliced_ends) >= MAX_SPLICES:
        raise OSError(errno.E2BIG, f"a job may have {MAX_SPLICES} splices")
