import errno
import itertools
import subprocess
import sys

import py9p
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.ninep_fuzz import BITS, DIALECTS, fuzz_decoder
from uemfs.ninep import codec
from uemfs.ninep.address import parse

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
TEXT = st.binary(max_size=20).map(lambda raw: raw.decode("utf-8", "surrogateescape"))
QID = st.binary(min_size=13, max_size=13)
FIELDS = {letter: st.integers(0, 2**bits - 1) for letter, bits in BITS.items()} | {
    "q": QID,
    "t": TEXT,
    "d": st.binary(max_size=200),
    "r": st.binary(max_size=60),
    "n": st.lists(TEXT, max_size=4),
    "w": st.lists(QID, max_size=4),
}


@st.composite
def messages(draw):
    dialect = draw(st.sampled_from(DIALECTS))
    kind = draw(st.sampled_from(sorted(dialect.layouts)))
    fields = tuple(draw(FIELDS[letter]) for letter in dialect.layouts[kind].letters)
    return dialect, (kind, draw(FIELDS["H"]), fields)


@SEEDED
@given(messages())
def test_a_message_survives_the_round_trip_and_no_part_of_it_decodes(example):
    dialect, message = example
    frame = dialect.encode(*message)
    assert dialect.decode(frame) == message
    for wrong in [frame + b"\0", *(frame[:end] for end in range(codec.HEADER.size, len(frame)))]:
        with pytest.raises(codec.Malformed):
            dialect.decode(wrong)


@SEEDED
@given(st.lists(messages(), max_size=4), st.lists(st.integers(0, 300), max_size=12))
def test_framing_is_the_same_wherever_the_stream_is_cut(examples, cuts):
    frames = [dialect.encode(*message) for dialect, message in examples]
    stream = b"".join(frames)
    for points in (sorted(cuts), range(len(stream))):
        framer, found = codec.Framer(codec.MAX_MESSAGE_BYTES), []
        for start, end in itertools.pairwise([0, *points, None]):
            framer.feed(stream[start:end])
            found += iter(framer.pop, None)
        assert found == frames


def test_the_bytes_are_those_of_plan9ports_codec():
    theirs = py9p.encode_message(py9p.Twrite(tag=7, fid=1, offset=2**40, data=b"abc"))
    assert codec.PLAIN.encode(codec.TWRITE, 7, (1, 2**40, b"abc")) == theirs


def test_mutated_messages_decode_or_are_refused():
    outcomes = fuzz_decoder(5000, seed=1)
    assert outcomes.total() == 5000
    assert min(outcomes[name] for name in ("decoded", "refused", "incomplete")) > 100


@pytest.mark.parametrize(
    ("address", "parts"),
    [("./s", "./s"), ("/a:1", "/a:1"), ("host:564", ("host", 564)), ("[::1]:0", ("::1", 0))],
)
def test_addresses(address, parts):
    assert parse(address) == parts


@pytest.mark.parametrize("address", ["", "host", ":1", "h:", "h:x", "h:65536", "::1:5", "h:²"])
def test_a_bad_address_says_what_a_good_one_is(address):
    with pytest.raises(OSError, match="HOST:PORT") as caught:
        parse(address)
    assert caught.value.errno == errno.EINVAL


def test_the_blocking_client_imports_nothing_slow():
    script = (
        "import sys, uemfs; before = set(sys.modules); import uemfs.ninep.blocking;"
        "print(*set(sys.modules) - before)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "uemfs.ninep.codec" in loaded
    assert not loaded & {"asyncio", "ssl", "dataclasses", "typing", "re", "logging"}
