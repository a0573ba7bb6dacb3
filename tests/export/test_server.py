"""The exporting 9P server, before a client that sends whatever it likes."""

import errno
import os
import random
import stat
import threading

import pytest

from uemfs.export import wire
from uemfs.export.caller.directory import ExportedDirectory
from uemfs.ninep import codec

SECRET = b"swordfish"
NAMES = "..", ".", "", "/", "a/..", "../outside", "up", "absolute", "link", "secret", "outside"


class Client:
    def __init__(self, export):
        self.export, self.serial = export, 0
        self.call(codec.TATTACH, 0, codec.NO_FID, "", "", 0)

    def send(self, requests, repeat=False):
        self.serial += not repeat
        return self.export.answer(wire.NINEP, wire.NINEP_HEADER.pack(1, 0, self.serial) + requests)

    def call(self, kind, *fields):
        answer, _, fields = codec.LINUX.decode(self.send(codec.LINUX.encode(kind, 0, fields)))
        if answer == codec.RLERROR:
            raise OSError(fields[0], os.strerror(fields[0]))
        return fields

    def read(self, *names):
        self.call(codec.TWALK, 0, 1, names)
        self.call(codec.TLOPEN, 1, os.O_RDONLY)
        return self.call(codec.TREAD, 1, 0, 100)[0]


@pytest.fixture
def site(tmp_path):
    for directory in "export/a", "outside":
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "outside/secret").write_bytes(SECRET)
    (tmp_path / "export/a/secret").write_bytes(b"public")
    (tmp_path / "export/up").symlink_to("../outside")
    (tmp_path / "export/absolute").symlink_to(tmp_path / "outside")
    (tmp_path / "export/link").symlink_to("../outside/secret")
    return tmp_path


@pytest.fixture
def client(site):
    def outside():
        seen = [(it, it.lstat()) for it in (site, site / "outside", *site.glob("outside/*"))]
        return [(path, it.st_mode, it.st_size, it.st_nlink, it.st_ctime_ns) for path, it in seen]

    export, before = ExportedDirectory(str(site / "export")), outside()
    yield Client(export)
    export.close()
    assert outside() == before


def test_the_top_is_its_own_parent(client):
    assert client.read("..", "..", "a", "..", "..", "a", "secret") == b"public"
    with pytest.raises(FileNotFoundError):
        client.read("..", "outside", "secret")


@pytest.mark.parametrize(
    ("names", "number"),
    [
        (["link"], errno.ELOOP),
        (["up", "secret"], errno.ENOTDIR),
        (["absolute", "secret"], errno.ENOTDIR),
        (["../outside/secret"], errno.EINVAL),
        (["/etc"], errno.EINVAL),
    ],
)
def test_no_link_is_followed_and_no_name_is_a_path(client, names, number):
    with pytest.raises(OSError) as refusal:
        client.read(*names)
    assert refusal.value.errno == number


def test_a_directory_that_is_moved_out_is_out_of_reach(site):
    client = Client(ExportedDirectory(str(site / "export")))
    client.call(codec.TWALK, 0, 5, ["a"])
    (site / "export/a").rename(site / "outside/a")
    for names in ["secret"], ["..", "secret"]:
        with pytest.raises(FileNotFoundError):
            client.call(codec.TWALK, 5, 6, names)


def test_swapping_a_directory_for_a_link_wins_no_race(site, client):
    export, done, seen = site / "export", threading.Event(), []

    def swap():
        while not done.is_set():
            for name in "a", "up":
                (export / name).rename(export / "racing")
                (export / "racing").rename(export / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        while len(seen) < 2000 or b"public" not in seen:
            try:
                seen.append(client.read("racing", "secret"))
            except OSError:
                seen.append(None)
    finally:
        done.set()
        swapper.join()
    assert set(seen) <= {b"public", None}


def test_it_makes_no_device_and_nothing_set_user_id_and_opens_no_pipe(site, client):
    with pytest.raises(PermissionError):
        client.call(codec.TMKNOD, 0, "disk", stat.S_IFBLK | 0o666, 8, 0, 0)
    client.call(codec.TWALK, 0, 2, [])
    client.call(codec.TLCREATE, 2, "shell", os.O_WRONLY, 0o6755, 0)
    assert not (site / "export/shell").stat().st_mode & 0o6000
    client.call(codec.TSETATTR, 2, 1, 0o6755, *[0] * 7)
    assert stat.S_IMODE((site / "export/shell").stat().st_mode) == 0o755
    os.mkfifo(site / "export/pipe")
    with pytest.raises(PermissionError):
        client.read("pipe")


def test_a_repeated_request_takes_effect_once(site, client):
    client.call(codec.TWALK, 0, 1, ["a", "secret"])
    client.call(codec.TLOPEN, 1, os.O_WRONLY | codec.LINUX_APPEND)
    request = codec.LINUX.encode(codec.TWRITE, 0, (1, 0, b"!"))
    assert client.send(request) == client.send(request, repeat=True)
    assert (site / "export/a/secret").read_bytes() == b"public!"


def test_no_sequence_of_requests_reads_or_changes_anything_outside(client):
    chance = random.Random(8)

    def name():
        return chance.choice([*NAMES, "a", "b"])

    makers = dict.fromkeys("BHQ", lambda: chance.choice([0, 0, 1, 100]))
    makers |= {"t": name, "d": lambda: b"written", "n": lambda: [name(), name()][: number() % 3]}
    makers["I"] = number = lambda: chance.choice([0, 0, 1, 1, 2, 2, 8, 0o777, 0o1002, 0x1FF])
    kinds = [kind for kind in codec.LINUX.layouts if kind % 2 == 0 and kind != codec.TVERSION]
    succeeded = set()
    for turn in range(20_000):
        kind = chance.choice([*kinds, *[codec.TWALK] * 5])
        if turn % 50 == 0:
            client.call(codec.TATTACH, 0, codec.NO_FID, "", "", 0)
        try:
            reply = client.call(kind, *(makers[it]() for it in codec.LINUX.layouts[kind].letters))
        except OSError:
            continue
        succeeded.add(kind)
        assert SECRET not in reply
    changing = {codec.TLCREATE, codec.TWRITE, codec.TSETATTR, codec.TRENAMEAT, codec.TLINK}
    assert changing | {codec.TREAD, codec.TSYMLINK, codec.TUNLINKAT} <= succeeded
