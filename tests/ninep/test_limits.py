"""Clients that are broken, greedy, stalled or flooding."""

import contextlib
import errno
import random
import threading

import pytest

from harness.ninep_fuzz import DIALECTS, mutate, random_message
from harness.ninep_wire import ROOT
from harness.waiting import eventually
from uemfs.ninep import codec as c
from uemfs.ninep import limits
from uemfs.ninep.session import HANDLERS

both_loops = pytest.mark.parametrize("served", ["uvloop", "asyncio"], indirect=True)


def frame(kind, body):
    return c.HEADER.pack(c.HEADER.size + len(body), kind, 7) + body


@pytest.mark.parametrize("dialect", [c.PLAIN, c.NATIVE])
@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (frame(250, b""), "no message of type 250"),
        (frame(c.TREAD, b"\0\0"), "ends before its last field"),
        (frame(c.TCLUNK, bytes(6)), "2 bytes after its last field"),
        (frame(c.TCLUNK + 1, b""), "not a request"),
    ],
)
def test_a_malformed_message_is_named_and_the_connection_lives(
    served, dial, dialect, message, cause
):
    wire = dial(dialect)
    wire.socket.sendall(message)
    kind, tag, fields = wire.receive()
    assert (kind, tag) == (dialect.error_kind, 7)
    assert cause in fields[-1]
    wire.sync()
    assert served.complaints == [fields[-1]]


@pytest.mark.parametrize(("size", "cause"), [(3, "no room for a header"), (8193, "over the limit")])
def test_broken_framing_closes_only_that_connection(served, dial, size, cause):
    broken, other = dial(msize=8192), dial()
    broken.open("file")
    broken.socket.sendall(c.HEADER.pack(size, c.TWRITE, 7))
    assert cause in broken.receive()[2][1]
    assert broken.receive() is None
    eventually(lambda: served.file.closes == [False])
    other.sync()


def test_version_comes_first(dial):
    wire = dial(c.PLAIN, msize=None)
    assert "must begin with Tversion" in wire.refusal(*wire.attach())
    assert "too small" in wire.refusal(c.TVERSION, 20, "9P2000")


def test_a_tag_in_use_is_refused(served, wire):
    served.file.hold("read")
    wire.send(0, c.TREAD, wire.open("file"), 0, 1)
    assert wire.refusal(c.TCLUNK, ROOT) == errno.EPROTO


def test_a_connection_that_never_attaches_is_dropped(dial, monkeypatch):
    monkeypatch.setattr(limits, "ATTACH_TIMEOUT_S", 1)
    attached, silent = dial(), dial(aname=None)
    assert silent.receive() is None
    attached.sync()


def test_walks_are_limited(dial):
    foreign, native = dial(c.LINUX), dial()
    foreign.call(c.TWALK, ROOT, 1, ["endless"] * limits.MAX_WALK_NAMES)
    assert foreign.refusal(c.TWALK, ROOT, 2, ["endless"] * 17) == errno.E2BIG
    native.call(c.TWALK, ROOT, 1, ["endless"] * limits.MAX_DEPTH)
    assert native.refusal(c.TWALK, 1, 2, ["x"]) == errno.E2BIG
    long_name = "x" * limits.MAX_PATH_CHARACTERS
    assert native.refusal(c.TWALK, ROOT, 2, ["endless", long_name]) == errno.E2BIG


def test_fids_are_limited(wire, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FIDS", 2)
    fid = wire.walk("a")
    assert wire.refusal(c.TWALK, ROOT, 9, []) == errno.EDQUOT
    wire.call(c.TCLUNK, fid)
    wire.walk("a")


def test_requests_are_limited_but_can_still_be_ended(served, wire):
    served.file.hold("read")
    fid = wire.open("file")
    for tag in range(1, limits.MAX_REQUESTS + 1):
        wire.send(tag, c.TREAD, fid, 0, 1)
    assert wire.refusal(c.TWALK, ROOT, 9, []) == errno.EDQUOT
    wire.call(c.TFLUSH, 1)
    wire.sync()


def test_the_data_of_blocked_writes_is_limited(served, wire, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WRITING_BYTES", 10)
    served.file.hold("write")
    fid = wire.open("file", c.WRITE_ONLY)
    wire.send(1, c.TWRITE, fid, 0, bytes(6))
    assert wire.refusal(c.TWRITE, fid, 0, bytes(6)) == errno.EDQUOT
    served.release(served.file, "write")
    wire.receive()
    assert wire.call(c.TWRITE, fid, 0, bytes(10)) == (10,)


def test_blocked_reads_are_promised_a_bounded_amount(served, wire, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESERVED_BYTES", c.MAX_IO_BYTES)
    served.bulk.hold("read")
    fid = wire.open("bulk")
    for tag in (1, 2):
        wire.send(tag, c.TREAD, fid, 0, c.MAX_IO_BYTES)
    wire.sync()
    served.release(served.bulk, "read")
    sizes = [len(wire.receive()[2][0]) for _ in range(2)]
    assert sizes == [c.MAX_IO_BYTES, limits.SHORT_READ_BYTES]


@both_loops
def test_a_stalled_client_holds_little_and_delays_nobody(served, dial):
    other, stalled, reads = dial(), dial(), 200
    fid = stalled.open("bulk")
    burst = (c.NATIVE.encode(c.TREAD, tag, (fid, 0, c.MAX_IO_BYTES)) for tag in range(reads))
    stalled.socket.sendall(b"".join(burst))
    for _ in range(50):
        other.sync()
    assert 1 <= served.bulk.reads <= 2
    assert served.call(served.transport.get_write_buffer_size) < 2 * c.MAX_MESSAGE_BYTES
    assert sorted(stalled.receive()[1] for _ in range(reads)) == list(range(reads))
    stalled.sync()


@both_loops
def test_a_flooding_client_takes_turns_with_another(served, dial):
    flooder, other, flood = dial(), dial(), 4000
    flooded, asked = flooder.open("file", c.WRITE_ONLY), other.open("file", c.WRITE_ONLY)
    sent = threading.Event()
    served.loop.call_soon_threadsafe(sent.wait, 30)  # so that all of it waits when the loop looks
    burst = (c.NATIVE.encode(c.TWRITE, tag, (flooded, 0, b"flood")) for tag in range(flood))
    flooder.socket.sendall(b"".join(burst))
    other.send(1, c.TWRITE, asked, 0, b"other")
    sent.set()
    assert len({flooder.receive()[1] for _ in range(flood)}) == flood
    assert served.file.writes.index(b"other") <= 3 * limits.MESSAGES_PER_TURN


@pytest.mark.parametrize("dialect", DIALECTS)
def test_random_requests_each_get_one_answer(served, dial, dialect, caplog):
    chance, wire = random.Random(2), dial(dialect)
    kinds = [kind for kind in HANDLERS if kind in dialect.layouts]
    for _ in range(1500):
        message = random_message(chance, dialect, kinds)
        if chance.random() < 0.3:
            message = mutate(chance, message, keep_framing=True)
        if message[4] != c.TVERSION:
            wire.socket.sendall(message)
            assert wire.receive()[1] == c.HEADER.unpack_from(message)[2]
        with contextlib.suppress(AssertionError):  # the root may have been clunked
            wire.call(*wire.attach())
    assert served.failures
    assert served.complaints
    assert not caplog.text
