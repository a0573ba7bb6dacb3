"""What one connection may ask of a server. The codec has the largest message."""

MIN_MESSAGE_BYTES = 256
MAX_GREETING_BYTES = 8192  # a message before the version is agreed
MAX_FIDS = 32768
MAX_REQUESTS = 8192  # in flight at once
MAX_WALK_NAMES = 16  # in one message of another 9P client, as walk(5) has it
MAX_DEPTH = 256
MAX_PATH_CHARACTERS = 8192
MAX_WRITING_BYTES = 128 << 20  # the data of writes in flight
# Blocked reads may all be answered at once, to a client that has stopped listening.
# So once this much is reserved for their replies, further ones are cut short.
MAX_RESERVED_BYTES = 128 << 20
SHORT_READ_BYTES = 16 << 10
ATTACH_TIMEOUT_S = 30.0
MESSAGES_PER_TURN = 32  # then the other connections have theirs
MEASURE_S = 1.0  # after which a stat gives no size
ENTRIES_PER_REPLY = 4096  # more would hold up the other connections
