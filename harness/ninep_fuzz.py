"""A seeded mutation fuzzer for the 9P framer and decoder."""

import random
from collections import Counter

from uemfs.ninep import codec, records

DIALECTS = (codec.PLAIN, codec.LINUX, codec.NATIVE)
BITS = {"B": 8, "H": 16, "I": 32, "Q": 64}
NAMES = ("", "a", "b", "..", "file", "hello", "many", "9P2000", "é\udcff", "x" * 300)
EDGES = (b"\0", b"\xff", b"\x7f", b"\x80", b"\0\0\0\0", b"\xff\xff", b"\xff\xff\xff\xff")


def random_field(chance, letter):
    match letter:
        case "q":
            return chance.randbytes(13)
        case "t":
            return chance.choice(NAMES)
        case "d":
            return chance.randbytes(chance.randrange(40))
        case "r":
            return records.plain_stat(chance.randbytes(13), chance.choice(NAMES), 0o644, 0, "ann")
        case "n":
            return chance.choices(NAMES, k=chance.randrange(4))
        case "w":
            return [chance.randbytes(13) for _ in range(chance.randrange(4))]
    return chance.choice((0, 1, 2, chance.getrandbits(BITS[letter])))


def random_message(chance, dialect, kinds=None):
    kind = chance.choice(kinds or list(dialect.layouts))
    fields = tuple(random_field(chance, letter) for letter in dialect.layouts[kind].letters)
    return dialect.encode(kind, chance.getrandbits(16), fields)


def mutate(chance, message, keep_framing):
    data = bytearray(message)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        match chance.randrange(5):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                edge = chance.choice(EDGES)
                data[at : at + len(edge)] = edge
            case 2:
                data[at:at] = chance.randbytes(chance.randint(1, 8))
            case 3:
                del data[at : at + chance.randint(1, 8)]
            case 4:
                del data[at:]
    if keep_framing:
        data = data.ljust(codec.HEADER.size, b"\0")
        data[:4] = len(data).to_bytes(4, "little")
    return bytes(data)


def fuzz_decoder(inputs: int, seed: int) -> Counter:
    """Count the inputs that were decoded, refused or incomplete. Any other outcome raises.

    What decodes must encode back to the very same bytes.
    """
    chance = random.Random(seed)
    outcomes = Counter()
    for number in range(inputs):
        dialect = chance.choice(DIALECTS)
        data = mutate(chance, random_message(chance, dialect), chance.random() < 0.8)
        try:
            outcomes[_decode(dialect, data, chance.randrange(len(data) + 1))] += 1
        except codec.Malformed:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"input {number} of seed {seed}, {dialect.version}: {data.hex()}")
            raise
    return outcomes


def _decode(dialect, data, cut):
    framer = codec.Framer(codec.MAX_MESSAGE_BYTES)
    framer.feed(data[:cut])
    frame = framer.pop()
    framer.feed(data[cut:])
    frame = frame or framer.pop()
    if frame is None:
        return "incomplete"
    kind, tag, fields = dialect.decode(frame)
    assert dialect.encode(kind, tag, fields) == frame
    if kind == codec.TWSTAT:
        records.plain_change(fields[1])
    return "decoded"
