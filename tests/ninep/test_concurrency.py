"""Blocked requests, flushes, closes and the races between them."""

import errno

import pytest

from harness.ninep_wire import ROOT
from harness.waiting import eventually
from uemfs.ninep import codec as c

RFLUSH = c.TFLUSH + 1


def test_flushes_are_answered_in_order_and_the_read_never(served, wire):
    served.file.hold("read")
    fid = wire.open("file")
    burst = [
        (c.TREAD, 1, (fid, 0, 9)),
        (c.TFLUSH, 2, (1,)),
        (c.TFLUSH, 3, (1,)),
        (c.TFLUSH, 4, (3,)),
    ]
    wire.socket.sendall(b"".join(c.NATIVE.encode(*message) for message in burst))
    assert [wire.receive() for _ in range(3)] == [(RFLUSH, tag, ()) for tag in (2, 3, 4)]
    assert (served.file.cancelled, served.file.reads) == (["read"], 0)
    assert wire.call(c.TFLUSH, 999) == ()
    assert served.failures == []


def test_a_request_that_took_effect_is_answered_before_its_flush(served, wire):
    served.file.hold("open")
    served.file.stubborn.add("open")
    wire.send(1, c.TLOPEN, wire.walk("file"), 0)
    wire.send(2, c.TFLUSH, 1)
    assert [wire.receive()[:2] for _ in range(2)] == [(c.TLOPEN + 1, 1), (RFLUSH, 2)]


def test_a_flushed_walk_leaves_no_fid(served, wire):
    served.slow.hold("walk")
    wire.send(1, c.TWALK, ROOT, 5, ["slow", "x"])
    wire.call(c.TFLUSH, 1)
    assert wire.refusal(c.TCLUNK, 5) == errno.EBADF


@pytest.mark.parametrize("leave", ["clunk", "disconnect"])
def test_an_open_that_finishes_for_nobody_is_closed(served, wire, leave):
    served.file.hold("open")
    served.file.stubborn.add("open")
    fid = wire.walk("file")
    wire.send(1, c.TLOPEN, fid, 0)
    wire.sync()
    if leave == "clunk":
        wire.send(2, c.TCLUNK, fid)
    else:
        wire.socket.close()
    eventually(lambda: served.file.closes == [leave == "clunk"])


def test_an_open_sent_behind_its_walk_waits_for_it(served, wire):
    served.slow.hold("walk")
    wire.send(1, c.TWALK, ROOT, 5, ["slow", "x"])
    wire.send(2, c.TLOPEN, 5, 0)
    wire.sync()
    served.release(served.slow, "walk")
    assert [wire.receive()[0] for _ in range(2)] == [c.TWALK + 1, c.TLOPEN + 1]
    assert wire.call(c.TREAD, 5, 0, 9) == (b"x",)


def test_an_open_sent_behind_a_failed_walk_opens_nothing(served, wire):
    served.slow.hold("walk")
    served.slow.faults["walk"] = OSError(errno.EHOSTDOWN, "away")
    wire.send(1, c.TWALK, ROOT, 5, ["slow", "x"])
    wire.send(2, c.TLOPEN, 5, 0)
    wire.sync()
    served.release(served.slow, "walk")
    assert [wire.receive()[2][0] for _ in range(2)] == [errno.EHOSTDOWN, errno.EBADF]
    assert served.failures == [("walk", "slow/x", errno.EHOSTDOWN)]


def test_a_clunk_ends_reads_and_waits_for_writes_and_the_close(served, wire):
    for action in ("read", "write", "close"):
        served.file.hold(action)
    fid = wire.open("file", c.READ_AND_WRITE)
    for tag in (1, 2, 3):
        wire.send(tag, c.TWRITE, fid, 0, b"%d" % tag)
    wire.send(4, c.TREAD, fid, 0, 9)
    wire.send(5, c.TCLUNK, fid)
    assert wire.receive()[:2] == (c.RLERROR, 4)
    assert served.file.waiting == 1  # one write at a time
    served.release(served.file, "write")
    assert [wire.receive()[1] for _ in range(3)] == [1, 2, 3]
    wire.sync()
    served.release(served.file, "close")
    assert wire.receive() == (c.TCLUNK + 1, 5, ())
    assert (served.file.writes, served.file.closes) == ([b"1", b"2", b"3"], [True])


def test_a_failed_close_is_reported_and_frees_the_fid(served, wire):
    served.file.faults["close"] = OSError(errno.EINVAL, "half a command")
    fid = wire.open("file")
    assert wire.refusal(c.TCLUNK, fid) == errno.EINVAL
    assert wire.refusal(c.TCLUNK, fid) == errno.EBADF
    assert served.failures == [("close", "file", errno.EINVAL)]


def test_a_flushed_clunk_is_answered_at_once_and_still_closes(served, wire):
    served.file.hold("close")
    wire.send(1, c.TCLUNK, wire.open("file"))
    wire.send(2, c.TFLUSH, 1)
    assert [wire.receive()[1] for _ in range(2)] == [1, 2]
    served.release(served.file, "close")
    eventually(lambda: served.file.closes == [True])
    wire.sync()


def test_a_close_behind_a_write_that_was_lost_is_not_orderly(served, wire):
    served.file.hold("write")
    fid = wire.open("file", c.WRITE_ONLY)
    wire.send(1, c.TWRITE, fid, 0, b"x")
    wire.send(2, c.TCLUNK, fid)
    wire.sync()
    wire.socket.close()
    eventually(lambda: served.file.closes == [False])
    assert (served.file.writes, served.disconnections) == ([], 1)


def test_blocked_shows_what_waits(served, wire):
    served.file.hold("read")
    wire.send(1, c.TREAD, wire.open("file"), 0, 9)
    wire.sync()
    (blocked,) = served.call(served.server.blocked)
    assert blocked._replace(age_s=0) == ("root", "read", "file", 0, "the test")
    assert blocked.age_s > 0


def test_hang_up_drops_only_the_unwanted(served, wire):
    wire.open("file")
    served.call(served.server.hang_up, lambda client: False)
    wire.sync()
    served.call(served.server.hang_up, lambda client: client is served)
    assert wire.receive() is None
    eventually(lambda: served.file.closes == [False])
    assert served.disconnections == 1


def test_close_returns_once_the_handles_are_closed(served, wire):
    served.file.hold("read")
    wire.send(1, c.TREAD, wire.open("file"), 0, 9)
    wire.sync()
    served.run(served.server.close())
    assert (served.file.cancelled, served.file.closes) == (["read"], [False])
