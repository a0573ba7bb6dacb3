"""A member's record on disk.

It is written at its full size before the member starts, and then changed only in place, so
that a full disk cannot keep the outcome from being recorded. In order, it holds the header,
a checksum, how much of each stream was dropped, whether a shepherd has begun, the ending, and
the paths of its cgroups.
"""

import os
from struct import Struct

from .meter import Usage

VERSION = 1
MAGIC = b"uemfs member"
STATES = ("", "done", "failed", "killed", "timeout", "lost")  # "": it has not ended
MAX_REASON_BYTES = 1024

# state, exit, reason, errno, cpu_seconds, max_rss, stdout_size, stderr_size, usage, as in Outcome,
# and whether processes were left that the shepherd had no right to kill
Ending = tuple[str, int, str, int, float, int, int, int, Usage, bool]

HEADER = Struct("<12sHQ?dd")  # magic, version, mark, transient, deadline, kill grace
CHECKSUM = Struct("<I")  # of the header and the cgroups, which say what to kill
DROPPED = Struct("<2Q")
_ENDING = Struct(f"<BH{MAX_REASON_BYTES}sHdQQQ3d2Q?")
DROPPED_AT = HEADER.size + CHECKSUM.size
BEGUN_AT = DROPPED_AT + DROPPED.size
_ENDING_AT = BEGUN_AT + 1
CGROUPS_AT = _ENDING_AT + _ENDING.size


def pack_ending(ending: Ending) -> bytes:
    state, status, reason, number, cpu_s, rss, stdout, stderr, usage, survivors = ending
    text = reason.encode(errors="backslashreplace")
    if len(text) > MAX_REASON_BYTES:  # a long path: the cause comes after it
        half = MAX_REASON_BYTES // 2 - 2
        text = text[:half] + b"..." + text[-half:]
    figures = number, cpu_s, rss, stdout, stderr, *usage
    return _ENDING.pack(STATES.index(state), status, text, *figures, survivors)


def unpack_ending(packed: bytes) -> Ending:
    fields = _ENDING.unpack(packed)
    state, status, text, number, cpu_s, rss, stdout, stderr = fields[:8]
    reason = text.rstrip(b"\0").decode(errors="ignore")
    usage, survivors = fields[8:-1], fields[-1]
    return STATES[state], status, reason, number, cpu_s, rss, stdout, stderr, usage, survivors


def ending_in(record: bytes) -> Ending:
    return unpack_ending(record[_ENDING_AT:CGROUPS_AT])


def write_ending(descriptor: int, packed: bytes) -> None:
    os.pwrite(descriptor, packed, _ENDING_AT)
