"""The requests that an export server answers. The first byte is the kind. All are safe to repeat.

CLAIM     a job's id. The reply is the verb and its paths, with NULs between them
NINEP     a `NINEP_HEADER`, then 9P2000.L requests. The reply is their replies
CONTENTS  nothing. The reply is the digests of the manifest's blocks, or nothing for "not yet"
BLOCK     a digest. The reply is that block
"""

import struct

CLAIM, NINEP, CONTENTS, BLOCK = b"c", b"9", b"m", b"b"

MAX_DATA_BYTES = 512 << 10  # of a block, read or write; with its headers it fits in one message

# The export mount, whose fids these are; one of its lanes, each of which carries one request at a
# time; and a serial number, which stays the same when the request is repeated.
NINEP_HEADER = struct.Struct("<QHQ")

# In the file `loans/TOKEN`, each read is a number and a request. Each write is that number,
# an errno or 0, and the error's text or the reply.
REQUEST_HEADER = struct.Struct("<Q")
REPLY_HEADER = struct.Struct("<QI")
