"""The splitting and joining, on real pipes, wherever the reads happen to end."""

import os
import select
import socket
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uemfs.client.background import in_background
from uemfs.push import joining, records, sending
from uemfs.push.records import Cutter, Format, RecordError, Records

ROOT = Path(__file__).parent.parent.parent
TEXT = (ROOT / "LICENSE").read_bytes() + (ROOT / "docs/internals/architecture.md").read_bytes()
ORDERED = (ROOT / "examples/ordered_merge.py").read_text()
PARAGRAPHS = """
def cut(data, ended):
    *whole, rest = data.split(b"\\n\\n")
    yield from (it + b"\\n\\n" for it in whole)
    if ended:
        yield rest
"""
LINES = Format(Records())

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
texts = st.builds(lambda a, n: TEXT[a : a + n], st.integers(0, len(TEXT)), st.integers(0, 4000))
cuts = st.lists(st.integers(1, 300), min_size=1, max_size=8)


def module(source):
    return Format(Records("module.py", source))


def pieces(data, sizes):
    start = 0
    while start < len(data):
        for size in sizes:
            if piece := data[start : start + size]:
                yield piece
            start += size


def source_of(data, sizes):
    """A descriptor whose reads end exactly there."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def feed():
        with ours:
            for piece in pieces(data, sizes):
                ours.send(piece)

    in_background(feed)
    return theirs


def drain(descriptor):
    with open(descriptor, "rb") as file:
        return file.read()


def send(how, data, sizes, count, format=LINES):
    pipes = [os.pipe() for _ in range(count)]
    outputs = [in_background(lambda it=reading: drain(it)) for reading, _ in pipes]
    with source_of(data, sizes) as source:
        assert how(source.fileno(), [writing for _, writing in pipes], format)
    return [output.result() for output in outputs]


def join(how, streams, sizes, format=LINES):
    sources = [source_of(stream, sizes) for stream in streams]
    reading, writing = os.pipe()
    output = in_background(lambda: drain(reading))
    with open(writing, "wb") as sink:
        how([source.fileno() for source in sources], sink, format)
    for source in sources:
        source.close()
    return output.result()


@seeded
@given(texts, cuts, st.integers(1, 4), st.integers(1, 4))
def test_word_frequencies_equal_the_local_ones(text, sizes, mappers, reducers):
    words = [b"\n".join(it.split()) for it in send(sending.round_robin, text, sizes, mappers)]
    hashed = [send(sending.by_hash, it, sizes, reducers) for it in words]
    counts = [Counter(join(joining.gather, it, sizes).split()) for it in zip(*hashed, strict=True)]
    reports = [b"".join(b"%d %s\n" % (n, word) for word, n in it.items()) for it in counts]
    expected = [b"%d %s" % (n, word) for word, n in Counter(text.split()).items()]
    assert sorted(join(joining.gather, reports, sizes).splitlines()) == sorted(expected)


@seeded
@given(texts, cuts, st.sampled_from([sending.round_robin, sending.by_hash]), st.booleans())
def test_records_come_through_whole_and_no_byte_is_added(text, sizes, how, null):
    end, format = b"\0" if null else b"\n", Format(Records(null=null))
    text = text.replace(b" ", end)
    joined = join(joining.gather, send(how, text, sizes, 3, format), sizes, format)
    assert sorted(joined.split(end)) == sorted(text.split(end))
    assert joined.rpartition(end)[2] == text.rpartition(end)[2]


@seeded
@given(texts, cuts, st.sampled_from([sending.round_robin, sending.by_hash]))
def test_a_module_cuts_the_same_records(text, sizes, how):
    format = module(PARAGRAPHS)
    shares = send(how, text, sizes, 3, format)
    found = [record for share in shares for record in format.cut(share, True) if record]
    assert sorted(found) == sorted(filter(None, format.cut(text, True)))


@seeded
@given(texts, cuts)
def test_the_ordered_merge_sorts(text, sizes):
    runs = [
        b"\n".join(sorted(it.splitlines())) + b"\n" * bool(it)
        for it in send(sending.round_robin, text, sizes, 3)
    ]
    merged = join(joining.merge, runs, sizes, module(ORDERED))
    assert merged.splitlines() == sorted(text.splitlines())


@pytest.mark.parametrize(
    "asked, alike",
    [
        (Records(), [b"%d a\n", b"  %d\tb\n", b"%d\r\n", b"%d"]),
        (Records(null=True), [b"%d a\0", b"%d\0", b"%d"]),
        (Records(field=2, delimiter=","), [b"a b,%d,c\n", b",%d\n", b"x,%d"]),
        (Records("m.py", "def key(record): return int(record)"), [b"%d\n", b"0%d\n", b"%d"]),
    ],
)
def test_equal_keys_go_the_same_way(asked, alike):
    format = Format(asked)

    def way(record):
        cutter = Cutter(format)
        shares = format.partition(cutter.feed(record) or cutter.feed(b""), 5)
        return shares.index(record)

    ways = [{way(form % key) for form in alike} for key in range(40)]
    assert {len(it) for it in ways} == {1}
    assert set.union(*ways) == set(range(5))


def test_a_few_lines_reach_every_member():
    assert send(sending.round_robin, b"1\n2\n3\n", [99], 3) == [b"1\n", b"2\n", b"3\n"]


def test_a_member_that_reads_nothing_holds_up_no_other():
    data = b"%9d\n" % 1 * 2_000_000
    (stuck, to_stuck), (quick, to_quick) = os.pipe(), os.pipe()
    with source_of(data, [50_000]) as source:
        dealing = in_background(
            lambda: sending.round_robin(source.fileno(), [to_stuck, to_quick], LINES)
        )
        most = drain(quick)  # to its end
        assert len(most) > 0.9 * len(data)
        assert most + drain(stuck) == data
        assert dealing.result()


def test_a_merge_that_waits_for_one_member_lets_the_others_go_on():
    (first, to_first), (second, to_second), (output, sink) = os.pipe(), os.pipe(), os.pipe()

    def merge():
        with open(sink, "wb") as stream:
            joining.merge([first, second], stream, module(ORDERED))

    in_background(merge)
    many = b"".join(b"b%07d\n" % it for it in range(200_000))
    for descriptor, data in (to_second, many), (to_first, b"a\n"):
        with open(descriptor, "wb") as stream:
            stream.write(data)
    assert drain(output) == b"a\n" + many
    os.close(first)
    os.close(second)


def test_a_hash_pipe_keeps_only_so_much_for_a_slow_member(monkeypatch):
    monkeypatch.setattr(sending, "MAX_BACKLOG_BYTES", 1 << 16)
    (source, feed), *pipes = os.pipe(), os.pipe(), os.pipe()
    hashing = in_background(lambda: sending.by_hash(source, [it for _, it in pipes], LINES))
    written = 0
    while select.select([], [feed], [], 0.2)[1]:
        written += os.write(feed, b"key\n" * 1024)
        assert written < 4 << 20
    os.close(feed)
    outputs = [in_background(lambda it=reading: drain(it)) for reading, _ in pipes]
    assert sorted(len(it.result()) for it in outputs) == [0, written]
    assert hashing.result()
    os.close(source)


def test_faults_of_the_stream_and_of_a_module(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1 << 20)
    with pytest.raises(RecordError, match="a record may have 1 MiB"):
        Cutter(LINES).feed(b"x" * (1 << 21))
    with pytest.raises(RecordError, match="leaving nothing out"):
        Cutter(module("def cut(data, ended): return data.split()")).feed(b"a b")
    pairs = Cutter(module("def cut(data, ended): return [data[:2]] if data[1:] else []"))
    assert pairs.feed(b"abc").records() == [b"ab"]
    with pytest.raises(RecordError, match="ends 1 bytes into a record"):
        pairs.feed(b"")
