"""Daemons configured by hand, on loopback: alone, stacked, as peers, and wrongly."""

import shutil
import socket
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import pytest
import tomlkit

import uemfs
from harness.needs import need_program, need_root
from harness.users import acting_as
from harness.waiting import eventually
from uemfs.daemon.local.processes import UEM, answers
from uemfs.peer.authority import Authority, holder


class Daemons:
    def __init__(self, path):
        self.path, self._running = path, []
        self._authority = Authority.create(path / "certs")

    def start(self, kind, name, /, place=None, users=("*", "root"), prefix=(), **settings):
        directory = self.path / (place or name)
        directory.mkdir()
        directory.chmod(0o777)
        table = {"name": name, "state": "state", "socket": "socket"}
        if users:
            identity = holder(kind, name, users)
            certificate = self._authority.path_for(identity)
            if not certificate.exists():
                self._authority.issue(identity)
            table |= {"certificate": str(certificate), "listen": "127.0.0.1:0"}
            table |= {"interfaces": ["127.0.0.1"], "zeroconf": False}
        (directory / "config.toml").write_text(tomlkit.dumps(table | settings))
        command = [*prefix, *UEM, kind, "--config", directory / "config.toml"]
        with (directory / "log").open("w") as log:
            process = subprocess.Popen(command, stderr=log)
        self._running.append(process)
        eventually(lambda: process.poll() is not None or answers(directory / "socket"))
        return process

    def connect(self, place):
        return uemfs.connect(str(self.path / place / "socket"))

    def read(self, place, path):
        with self.connect(place) as api:
            return api.read(path).decode()

    def address(self, place):
        lines = self.read(place, "info").splitlines()
        return next(line[5:] for line in lines if line.startswith("addr="))

    def await_nodes(self, place, *names):
        with self.connect(place) as api:
            eventually(lambda: [it["name"] for it in api.nodes("state=up")] == list(names))

    def log(self, place):
        return (self.path / place / "log").read_text()

    def stop(self):
        for process in self._running:
            process.terminate()
        for process in self._running:
            process.wait(30)


@pytest.fixture
def daemons():
    need_root()
    daemons = Daemons(Path(tempfile.mkdtemp(prefix="uem-", dir="/tmp")))
    daemons.path.chmod(0o755)
    yield daemons
    daemons.stop()
    logs = "".join(path.read_text() for path in daemons.path.glob("*/log"))
    shutil.rmtree(daemons.path)
    assert "Traceback" not in logs, logs


def test_a_lone_node_serves_the_whole_tree_and_only_its_own_user(daemons):
    # It may read anywhere, since the interpreter may lie in root's home.
    powers = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    prefix = need_program("setpriv"), "--reuid=daemon", "--regid=daemon", "--clear-groups", *powers
    daemons.start("node", "solo", users=None, prefix=prefix)
    with acting_as("daemon"):
        api = daemons.connect("solo")
    with api:
        assert api.ls("nodes") == ["solo"] and "solo" in api.ls("views/phys/solo/solo")
        assert api.run(["id", "-un"]).stdout == b"daemon\n"
        assert api.submit(["false"]).wait() == 1
    with acting_as("nobody"), pytest.raises(PermissionError, match="solo serves only daemon"):
        daemons.connect("solo")
    with pytest.raises(FileNotFoundError, match="the user root is short"):
        daemons.read("solo", "clone")


def test_registries_stack_by_zeroconf_in_any_order_of_starting(daemons):
    daemons.start("node", "n1", zeroconf=True)
    for name, level in ("top", 3), ("rack", 1), ("site", 2):
        daemons.start("registry", name, level=level, zeroconf=True)
    for child, parent in ("n1", "rack"), ("rack", "site"), ("site", "top"):
        eventually(
            partial(
                daemons.read, "top", f"proc/query/kind=node,registry/parent={parent}/{child}/info"
            )
        )
    with daemons.connect("top") as api:
        eventually(lambda: "n1" in api.ls("views/phys/top/rack"))
        assert api.run(["printenv", "UEM_NODE"]).stdout == b"n1\n"


def test_the_roots_of_two_sites_share_their_nodes(daemons):
    daemons.start("registry", "east")
    daemons.start("registry", "west", peers=daemons.address("east"))
    daemons.start("node", "e1", parent=daemons.address("east"), cpus=1)
    daemons.start("node", "w1", parent=daemons.address("west"), cpus=1)
    for place in "e1", "w1":
        daemons.await_nodes(place, "e1", "w1")
    with daemons.connect("w1") as west, daemons.connect("e1") as east:
        with west.allocate() as first, west.allocate(wait=False) as second:
            assert (first.info()["nodes"], second.info()["nodes"]) == ("w1", "e1")
            assert east.job(second.id).info()["nodes"] == "e1"
            waiting = east.submit(["printenv", "UEM_NODE"], on="num=2")
        assert sorted(west.job(waiting.id).stdout().split()) == [b"e1", b"w1"]
        assert {"east", "west"} < set(east.ls("views/phys"))


def test_of_two_sites_the_one_that_can_meet_a_deadline_gets_the_job(daemons):
    daemons.start("registry", "east")
    daemons.start("registry", "west", peers=daemons.address("east"))
    daemons.start("node", "e1", parent=daemons.address("east"), cpus=1)
    daemons.start("node", "w1", parent=daemons.address("west"), cpus=1)
    for place in "east", "west":
        daemons.await_nodes(place, "e1", "w1")
    with daemons.connect("east") as east, daemons.connect("west") as west:
        submit = partial(east.submit, ["printenv", "UEM_NODE"])
        with east.allocate("time=3h"), west.allocate("time=1h") as shorter:
            with pytest.raises(OSError, match=r"earliest possible is \S+, at west"):
                submit(on="time=30m/deadline=+1h")
            urgent, patient = (submit(on=f"time=30m/deadline={it}") for it in ("+2h", "+4h"))
            assert [it.info()["booked_at"] for it in (urgent, patient)] == ["west", "east"]
            later = west.submit(["sleep", "600"], on="name=w1/time=2h")
            with pytest.raises(OSError, match="earliest possible"):
                west.submit(["true"], on="time=30m/deadline=+100m")
            shorter.release()
            assert urgent.stdout() == b"w1\n"
            eventually(lambda: later.info()["state"] == "running")
            later.release()
        assert patient.stdout() == b"e1\n"


def test_a_second_daemon_with_one_name_is_refused(daemons):
    daemons.start("registry", "top", level=2)
    daemons.start("registry", "rack", parent=daemons.address("top"))
    daemons.start("node", "twin", parent=daemons.address("top"))
    daemons.await_nodes("rack", "twin")
    before = daemons.read("top", "nodes/twin/info").split("load=")[0]
    second = daemons.start("node", "twin", place="second", parent=daemons.address("rack"))
    assert second.wait(30) == 1
    assert "another daemon named twin is up" in daemons.log("second")
    assert daemons.read("top", "nodes/twin/info").startswith(before)


def test_registries_that_name_each_other_make_no_loop(daemons):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        later = f"127.0.0.1:{probe.getsockname()[1]}"
    daemons.start("registry", "one", parent=later)
    daemons.start("registry", "two", parent=daemons.address("one"), listen=later)
    daemons.start("node", "n1", parent=later)
    daemons.await_nodes("one", "n1")
    eventually(lambda: "cannot be beneath it too" in daemons.log("one") + daemons.log("two"))


def test_root_runs_no_jobs_across_a_cluster_unless_its_certificates_say_so(daemons):
    daemons.start("registry", "head", users=["*"])
    daemons.start("node", "shared", users=["*"], parent=daemons.address("head"))
    daemons.start("node", "own", users=["daemon"], parent=daemons.address("head"))
    daemons.await_nodes("head", "own", "shared")
    with pytest.raises(FileNotFoundError, match=r"the user root is short.*as another user"):
        daemons.read("head", "cloud/clone")
    with pytest.raises(PermissionError, match="must name root"):
        daemons.read("shared", "cloud/clone")
    for user, nodes in ("nobody", ["shared"]), ("daemon", ["own", "shared"]):
        with acting_as(user):
            api = daemons.connect("head")
        with api:
            assert [it for it in api.ls("cloud") if it in ("own", "shared")] == nodes
    with daemons.connect("head") as admin, daemons.connect("shared") as local_root:
        admin.write("nodes/own/ctl", "drain\n")
        with pytest.raises(PermissionError):
            local_root.write("nodes/own/ctl", "resume\n")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": {"place": "nope"}}, "no policy is named 'nope'"),
        ({"policy": {"place": "own", "modules": {"own": "gone.py"}}}, "'own' cannot be loaded"),
        ({"name": "other"}, "is for the node n1"),
        ({"state": "/proc/none"}, "/proc/none"),
    ],
)
def test_a_daemon_that_cannot_start_says_why(daemons, settings, cause):
    assert daemons.start("node", "n1", **settings).wait(30) == 1
    assert cause in daemons.log("n1")


def test_a_node_that_cannot_join_says_what_to_do(daemons):
    daemons.start("node", "alone", zeroconf=False)
    daemons.start("node", "astray", parent="127.0.0.1:1")
    eventually(lambda: "refused; check the address" in daemons.log("astray"))
    eventually(lambda: "no registry of this certificate's cluster" in daemons.log("alone"))


def test_a_port_that_is_taken_is_named(daemons):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        address = f"127.0.0.1:{rival.getsockname()[1]}"
        assert daemons.start("node", "n1", listen=address).wait(30) == 1
    assert f"cannot listen on {address}: Address already in use" in daemons.log("n1")
