"""The protocol's rules, message by message."""

import errno
import os
import stat

import py9p
import pytest

from harness.ninep_tree import BULK
from harness.ninep_wire import ROOT
from harness.waiting import eventually
from uemfs.ninep import codec as c
from uemfs.ninep.files import Access, Attach


@pytest.mark.parametrize(
    ("asked", "agreed"),
    [
        ((8192, "9P2000"), (8192, "9P2000")),
        ((8192, "9P2000.u"), (8192, "9P2000")),
        ((2**32 - 1, "9P2000.L"), (c.MAX_MESSAGE_BYTES, "9P2000.L")),
        ((8192, "9P3000"), (8192, "unknown")),
    ],
)
def test_version(dial, asked, agreed):
    assert dial(c.PLAIN, msize=None).call(c.TVERSION, *asked) == agreed


def test_a_new_version_aborts_requests_and_frees_fids(served, wire):
    served.file.hold("read")
    fid = wire.open("file")
    wire.send(1, c.TREAD, fid, 0, 10)
    wire.sync()
    wire.call(c.TVERSION, 8192, c.NATIVE.version)
    eventually(lambda: served.file.closes == [False])
    assert served.file.cancelled == ["read"]
    assert wire.refusal(c.TCLUNK, ROOT) == errno.EBADF


def test_steps_that_are_sent_together_are_answered_though_the_last_blocks(served, wire):
    served.file.hold("read")
    steps = (c.TWALK, (ROOT, 9, ["file"])), (c.TLOPEN, (9, c.READ_ONLY)), (c.TREAD, (9, 0, 10))
    encoded = (c.NATIVE.encode(kind, tag, fields) for tag, (kind, fields) in enumerate(steps))
    wire.socket.sendall(b"".join(encoded))
    assert [wire.receive()[:2] for _ in range(2)] == [(c.TWALK + 1, 0), (c.TLOPEN + 1, 1)]
    served.release(served.file, "read")
    assert wire.receive()[:2] == (c.TREAD + 1, 2)


def test_attach_says_who_asks(served, dial):
    dial(c.PLAIN, aname="/")
    dial(c.LINUX, aname=None).call(c.TATTACH, 0, c.NO_FID, "", "", 1000)
    dial(c.NATIVE)
    assert served.attaches == [
        Attach("ann", None, False),
        Attach("", 1000, False),
        Attach("ann", None, True),
    ]


def test_an_unknown_attach_name_is_refused(dial):
    wire = dial(aname=None)
    assert wire.refusal(*wire.attach("other")) == errno.ENOENT


def test_a_refused_connection_hears_why_and_is_closed(served, dial):
    served.refusal = OSError(errno.EACCES, "not you")
    wire = dial(aname=None)
    assert wire.call(*wire.attach(), expect=c.RLERROR) == (errno.EACCES, "not you")
    assert wire.receive() is None


def test_each_dialect_has_its_own_error(dial):
    replies = [
        dial(dialect).call(c.TWALK, ROOT, 1, ["no"], expect=dialect.error_kind)
        for dialect in (c.PLAIN, c.LINUX, c.NATIVE)
    ]
    assert replies == [
        ("No such file or directory",),
        (errno.ENOENT,),
        (errno.ENOENT, "there is no 'no' here"),
    ]


def test_a_walk_that_fails_later_makes_no_fid(served, dial):
    foreign, native = dial(c.LINUX), dial()
    assert len(foreign.call(c.TWALK, ROOT, 1, ["a", "no", "c"])[0]) == 1
    assert native.refusal(c.TWALK, ROOT, 1, ["a", "no", "c"]) == errno.ENOENT
    assert foreign.refusal(c.TCLUNK, 1) == native.refusal(c.TCLUNK, 1) == errno.EBADF
    assert served.failures == [("walk", "a/no", errno.ENOENT)] * 2


def test_a_qid_depends_on_the_path_alone(dial):
    first, second = dial(c.PLAIN), dial(c.LINUX)
    (root,) = first.call(c.TWALK, ROOT, 1, [".."])[0]
    a, b, up, top, above = second.call(c.TWALK, ROOT, 1, ["a", "b", "..", "..", ".."])[0]
    assert (up, top, above) == (a, root, root)
    assert first.call(c.TWALK, ROOT, 2, ["a", "b"]) == ([a, b],)
    assert len({root, a, b, *first.call(c.TWALK, ROOT, 3, ["endless", "a", "b"])[0]}) == 6


def test_walk_and_stat_open_nothing(served, wire):
    attributes = wire.call(c.TGETATTR, wire.walk("file"), 0x7FF)
    assert (attributes[2], attributes[3], attributes[7]) == (stat.S_IFREG | 0o666, 0, 8)
    assert served.file.opens == []


def test_fids_are_checked(served, wire):
    unopened, reading, directory = wire.walk("file"), wire.open("file"), wire.open("a")
    writing = wire.open("file", c.WRITE_ONLY)
    wire.call(c.TWALK, directory, 100, ["b"])  # as Linux does
    for number, request in [
        (errno.EBADF, (c.TWALK, ROOT, reading, [])),
        (errno.EBADF, (c.TWALK, directory, directory, ["b"])),
        (errno.ENOTDIR, (c.TWALK, unopened, 101, [".."])),
        (errno.EINVAL, (c.TWALK, ROOT, 101, ["a/b"])),
        (errno.EBADF, (c.TLOPEN, reading, 0)),
        (errno.EBADF, (c.TREAD, unopened, 0, 1)),
        (errno.EBADF, (c.TREAD, writing, 0, 1)),
        (errno.EBADF, (c.TWRITE, reading, 0, b"x")),
        (errno.EISDIR, (c.TREAD, directory, 0, 1)),
        (errno.ENOTDIR, (c.TREADDIR, reading, 0, 100)),
        (errno.EINVAL, (c.TREADDIR, directory, 0, 1)),
        (errno.EACCES, (c.TLOPEN, wire.walk("hello"), c.READ_AND_WRITE)),
        (errno.EACCES, (c.TLOPEN, wire.walk("ctl"), c.READ_ONLY)),
        (errno.EISDIR, (c.TLOPEN, wire.walk("a"), c.WRITE_ONLY)),
    ]:
        assert wire.refusal(*request) == number, request
        assert served.failures.pop()[2] == number


@pytest.mark.parametrize(
    ("dialect", "flags", "append"),
    [
        (c.PLAIN, 0, True),
        (c.PLAIN, c.PLAIN_TRUNCATE, False),
        (c.LINUX, 0, False),
        (c.LINUX, c.LINUX_APPEND, True),
        (c.NATIVE, c.LINUX_APPEND, True),
    ],
)
def test_append(served, dial, dialect, flags, append):
    dial(dialect).open("file", c.WRITE_ONLY | flags)
    assert served.file.opens == [Access(write=True, append=append)]


def test_creating_what_exists_opens_it(served, dial):
    linux, plain = dial(c.LINUX), dial(c.PLAIN)
    linux.call(c.TLCREATE, ROOT, "file", c.WRITE_ONLY, 0o644, 0)
    plain.call(c.TCREATE, ROOT, "file", 0o644, c.WRITE_ONLY)
    assert linux.call(c.TWRITE, ROOT, 0, b"ab") == plain.call(c.TWRITE, ROOT, 9, b"cd") == (2,)
    assert served.file.writes == [b"ab", b"cd"]


def test_the_tree_cannot_be_reshaped(served, wire):
    fid = wire.open("file")
    for request in [
        (c.TLCREATE, ROOT, "new", c.WRITE_ONLY, 0o644, 0),
        (c.TMKDIR, ROOT, "new", 0o755, 0),
        (c.TRENAMEAT, ROOT, "file", ROOT, "new"),
        (c.TUNLINKAT, ROOT, "file", 0),
        (c.TSETATTR, fid, 0x1, 0o600, *[0] * 7),
        (c.TSETATTR, fid, 0x8, 0, 0, 0, 5, *[0] * 4),
        (c.TSETATTR, wire.walk("hello"), 0x8, *[0] * 8),
        (c.TREMOVE, fid),
    ]:
        assert wire.refusal(*request) == errno.EACCES, request
    assert len(served.failures) == 8
    assert served.file.closes == [True]
    assert wire.refusal(c.TCLUNK, fid) == errno.EBADF


def test_what_linux_sends_in_passing_is_harmless(served, wire):
    fid = wire.open("file", c.WRITE_ONLY)
    assert wire.call(c.TSETATTR, fid, 0x8 | 0x20, *[0] * 8) == wire.call(c.TFSYNC, fid, 0) == ()
    assert wire.call(c.TLOCK, fid, 1, 0, 0, 0, 7, "host") == (0,)
    assert wire.call(c.TGETLOCK, fid, 1, 0, 0, 7, "host") == (2, 0, 0, 7, "host")
    assert wire.call(c.TSTATFS, fid)[1] == 4096
    assert wire.refusal(c.TXATTRWALK, fid, 50, "user.x") == errno.EOPNOTSUPP
    assert wire.refusal(c.TCLUNK, 50) == errno.EBADF
    assert served.failures == []


def test_a_read_fits_the_message_size(dial):
    wire = dial(c.LINUX, msize=4096)
    assert wire.call(c.TREAD, wire.open("bulk"), 5, 2**32 - 1) == (BULK[5 : 5 + 4096 - 24],)


def test_a_long_sentence_is_cut_to_fit(served, dial):
    served.file.faults["open"] = OSError(errno.EINVAL, "\ud800" + "é" * 5000)
    wire = dial(msize=256)
    number, sentence = wire.call(c.TLOPEN, wire.walk("file"), 0, expect=c.RLERROR)
    assert (number, sentence) == (errno.EINVAL, "\\ud800" + "é" * 113)


def test_v9fs_gets_an_empty_reply_after_each_short_one(dial):
    wire = dial(c.LINUX, aname="v9fs")
    fid = wire.open("stream", c.READ_AND_WRITE)
    assert wire.call(c.TREAD, fid, 0, 100) == (b"first\n",)
    wire.call(c.TWRITE, fid, 0, b"second\n")
    assert wire.call(c.TREAD, fid, 6, 94) == (b"",)
    assert wire.call(c.TREAD, fid, 6, 100) == (b"second\n",)


def test_a_plain_directory_is_a_snapshot_read_in_order(served, dial):
    wire = dial(c.PLAIN)
    fid, names, offset = wire.open(""), [], 0
    expected = list(served.root.children)
    while data := wire.call(c.TREAD, fid, offset, 100)[0]:  # room for one entry, not two
        names.append(py9p.decode_dir(data).name)
        offset += len(data)
        served.root.children.pop("endless", None)
    assert names == expected
    assert wire.refusal(c.TREAD, fid, 1, 100) == os.strerror(errno.EINVAL)
    assert b"endless" not in wire.call(c.TREAD, fid, 0, 8000)[0]


def test_readdir_resumes_from_any_entrys_offset(dial):
    wire = dial(c.LINUX)
    fid, entry = wire.open("many"), c.Layout("qQBt")
    (qid, offset, kind, name), _ = entry.unpack(wire.call(c.TREADDIR, fid, 0, 100)[0], 0)
    assert (kind, name) == (8, "entry0")
    assert wire.call(c.TWALK, fid, 9, ["entry0"]) == ([qid],)
    assert entry.unpack(wire.call(c.TREADDIR, fid, offset, 100)[0], 0)[0][3] == "entry1"
    assert wire.call(c.TREADDIR, fid, 2**64 - 1, 100) == (b"",)


@pytest.mark.parametrize("fault", [KeyError("bug"), TimeoutError()])
def test_a_fault_in_the_tree_is_eio_and_no_more(served, wire, caplog, fault):
    served.file.faults["read"] = fault
    assert wire.refusal(c.TREAD, wire.open("file"), 0, 1) == errno.EIO
    assert served.failures == [("read", "file", errno.EIO)]
    assert ("KeyError" in caplog.text) == isinstance(fault, KeyError)
    wire.sync()
