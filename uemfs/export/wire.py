"""What a lender is asked. The first byte of a question is its kind, and each is safe to repeat.

CLAIM     a job's id. The answer is the verb and its paths, with NULs between them
NINEP     a `TURN`, then 9P2000.L requests. The answer is their replies
CONTENTS  nothing. The answer is the digests of the manifest's blocks, or nothing for "not yet"
BLOCK     a digest. The answer is that block
"""

import struct

CLAIM, NINEP, CONTENTS, BLOCK = b"c", b"9", b"m", b"b"

MAX_DATA_BYTES = 512 << 10  # of a block, read or write; with its headers it fits in one message

# The borrower, whose fids these are; one of its lanes; and a number that a repeat has again.
TURN = struct.Struct("<QHQ")

# In the file `loans/TOKEN`, each read is a number and a question. Each write is that number,
# an errno or 0, and the sentence or the answer.
QUESTION = struct.Struct("<Q")
ANSWER = struct.Struct("<QI")
