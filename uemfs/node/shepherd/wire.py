"""Messages between a daemon and a shepherd: marshalled tuples, each after its length.

A daemon may adopt the shepherds of an earlier release, so a change to a message needs a new
`record.VERSION`.

To the shepherd:  (START, order), with descriptors of the member's record and then its spools
                  (SIGNAL, number)  (KILL,)  (FEED, offset, data, end)
                  (WATCH, stream, beyond)  (DROP, stream, before)
                  (RESIZE, rows, columns)  (LET_GO, descriptor)  (FAIL, reason)  (ANSWER, value)
                  (LIMITS, seconds from the start or None, bytes of memory)
                  (tag, field...) for a `ShepherdRequest` that has no number here
To the daemon:    (STATUS, started, blocked, bytes fed, input state, which streams have ended)
                  (ENDED, packed ExitRecord, its pid if it stays or else 0); 0.1.0 sends no pid
                  (ASK, fences passed, keys to put or the key to get)
                  (EARLIER, CPU seconds of the shepherd's earlier members)
"""

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

START, SIGNAL, KILL, FEED, WATCH, DROP, STATUS, ENDED = range(8)
RESIZE, LET_GO, FAIL, ANSWER, ASK, EARLIER, LIMITS = range(8, 15)
NUMBERS = {"Resize": RESIZE}  # by the tag of a request, since shepherds of 0.1.0 know no tags
INPUT_READY, INPUT_FULL, INPUT_ENDED, INPUT_CLOSED = range(4)
STREAMS = ("stdout", "stderr", "reports")  # only a task engine has the last
REPORTS = STREAMS.index("reports")
OUTPUT_LOST = "cannot keep the job's output"
PAST_QUOTA = "it is past the node's spool_quota of %d bytes; write it to a file"

# A task engine's descriptors, after those of its streams: a pipe to its shepherd for the lines
# `wait STREAM`, `go STREAM` and `fail REASON`, and its user's directory for `DiskShare`.
NOTICES, SHARE = 4, 5

_LENGTH_BYTES = 4
_MARSHAL_VERSION = 4


def encode(*message: object) -> bytes:
    body = marshal.dumps(message, _MARSHAL_VERSION)  # type: ignore[arg-type]
    return len(body).to_bytes(_LENGTH_BYTES) + body


def take_messages(received: bytearray) -> "list[tuple[Any, ...]]":
    """Remove the whole messages from the front of `received`."""
    messages = []
    while len(received) >= (end := _LENGTH_BYTES + int.from_bytes(received[:_LENGTH_BYTES])):
        messages.append(marshal.loads(received[_LENGTH_BYTES:end]))
        del received[:end]
    return messages
