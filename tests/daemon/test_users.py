"""Two real users try each other's files and verbs, by every way in."""

import asyncio
import errno
import pwd
import re
import socket

import pytest

import uemfs
from harness.cluster import Cluster
from harness.needs import need_root
from harness.users import acting_as
from harness.waiting import eventually
from tests.mount.mounting import Mount
from uemfs.client.session import Session
from uemfs.daemon.access import MAX_CONNECTIONS_PER_USER
from uemfs.jobs.home import MAX_IDLE_PER_USER
from uemfs.peer.authority import Authority, holder
from uemfs.peer.discovery import Announcement, Discovery
from uemfs.peer.tls import Credentials
from uemfs.verbs.job import JOB_VERBS

OWNER, OTHER = "daemon", "nobody"  # every Linux system has them
SECRET = "swordfish"
PRIVATE = "stdout", "stderr", "log/stdout", "log/stderr", "0/stdout", "1/log/stderr"


@pytest.fixture(scope="module")
def cluster():
    need_root()
    with Cluster("name=a cpus=8", "name=b cpus=8", mount=False) as cluster:
        authority = Authority(cluster.dir / "certs")
        cluster.certificates = {it: authority.issue(holder("user", it)) for it in (OWNER, OTHER)}
        assert cluster.wait(cluster.start("exec true")) == 0  # imports, while we may still read
        yield cluster


class ThroughMount:
    def __init__(self, mount, name):
        self._mount, self._name = mount, name

    def read(self, path):
        with acting_as(self._name):
            return (self._mount / path).read_bytes()

    def write(self, path, text):
        with acting_as(self._name), (self._mount / path).open("wb", buffering=0) as file:
            file.write(text.encode())


def over_socket(cluster, name, server="root"):
    with acting_as(name):
        return cluster.connect(server)


def over_tls(cluster, name, monkeypatch):
    monkeypatch.setenv("UEM_CERT", str(cluster.certificates[name]))
    return uemfs.connect(cluster.info("nodes/b")["addr"])


@pytest.fixture(params=["socket", "tls", "mount"])
def other(request, cluster, monkeypatch):
    if request.param == "mount":
        with Mount(cluster.scratch / "mnt", cluster.socket(), "--allow-other") as mount:
            yield ThroughMount(mount, OTHER)
    elif request.param == "tls":
        with over_tls(cluster, OTHER, monkeypatch) as api:
            yield api
    else:
        with over_socket(cluster, OTHER, "a") as api:
            yield api


@pytest.fixture
def owner(cluster):
    with over_socket(cluster, OWNER) as api:
        yield api


def start(api, *commands, on="num=2"):
    job = api.allocate(on)
    job.ctl("dir", "/")
    for command in commands:
        job.ctl(*command)
    return job


def refused(action, *arguments):
    with pytest.raises(PermissionError):
        action(*arguments)


def test_another_user_sees_that_a_job_exists_and_no_more(owner, other):
    job = start(owner, ("env", f"KEY={SECRET}"), ("sh", "echo $KEY; echo $KEY >&2; cat"))
    for directory in f"proc/{job.id}", f"cloud/{job.id}", f"views/user/{OWNER}/sh/{job.id}":
        assert f"user={OWNER}".encode() in other.read(f"{directory}/info")
        for name in PRIVATE:
            refused(other.read, f"{directory}/{name}")
        for name in "stdin", "0/stdin":
            refused(other.write, f"{directory}/{name}", "x")
    for name in "stdout", "log/stderr":
        refused(other.read, f"nodes/a/proc/{job.id}/{name}")
    job.ctl("eof")
    assert job.stdout() == f"{SECRET}\n{SECRET}\n".encode() and job.wait() == 0
    for path in f"proc/{job.id}/info", f"proc/{job.id}/events", "history", "blocked", "errors":
        assert SECRET.encode() not in other.read(path)


def test_another_user_can_give_it_no_command(owner, other):
    job = start(owner)
    before = job.info()
    for name, verb in JOB_VERBS.items():
        line = " ".join([name, *("1" for word in verb.usage.split())]) + "\n"
        for ctl in (f"proc/{job.id}", f"proc/{job.id}/0", f"nodes/a/proc/{job.id}"):
            refused(other.write, f"{ctl}/ctl", line)
    for line in "exec id\n", "kill\n", "release\n", "env A=1\n", "tag mine\n":
        refused(other.write, f"proc/query/user={OWNER}/ctl", line)
    with pytest.raises(FileNotFoundError):
        other.read(f"cloud/in={job.id}/clone")
    assert job.info() == before


def test_another_user_can_splice_neither_from_it_nor_into_it(owner, other):
    job, theirs = start(owner), other.read("wait/clone").decode().strip()
    for end in job.id, f"{job.id}/1":
        refused(other.write, f"proc/{theirs}/ctl", f"splice {end} 1 0\n")
        refused(other.write, f"proc/{end}/ctl", f"splice {theirs} 1 0\n")
        refused(owner.write, f"proc/{end}/ctl", f"splice {theirs} 1 0\n")
    other.write(f"proc/{theirs}/ctl", "release\n")
    job.ctl("sh", "echo still mine")
    assert job.stdout() == b"still mine\n" * 2


def test_a_user_may_splice_their_own_and_an_admin_only_from_it(cluster, owner):
    sender, receiver = start(owner, on="name=a"), start(owner, on="name=b")
    admins = cluster.start(on="name=b")
    refused(cluster.write, f"proc/{receiver.id}/ctl", f"splice {admins} 1 0\n")
    cluster.write(f"proc/{admins}/ctl", f"splice {sender.id} 2 0\nexec cat\n")
    receiver.ctl("splice", sender.id, "1", "5")
    receiver.exec("cat", "/dev/fd/5")
    sender.ctl("sh", "echo one > /dev/stdout; echo two >&2")
    assert (receiver.stdout(), cluster.read(f"proc/{admins}/stdout")) == (b"one\n", "two\n")


def test_a_terminal_is_its_users_alone(owner):
    job = start(owner, ("pty",), ("sh", "stat -c %U:%A $(tty)"), on="")
    assert re.fullmatch(rf"{OWNER}:crw--.----\s+", job.stdout().decode())


def test_admins_verbs_are_not_for_users(owner, other):
    verbs = "drain", "resume", "tag x", "untag os", f"reserve {OTHER} now 1h", "halt", "forget b"
    for ctl in "nodes/a/ctl", "proc/query/kind=node/ctl":
        for verb in verbs:
            refused(other.write, ctl, f"{verb}\n")
    refused(other.write, "policy/ctl", "place spread\n")
    refused(other.write, "peer/link", "x")
    owner.write("ctl", "view theirs os\n")
    refused(other.write, "ctl", "view theirs arch\n")
    refused(other.write, "ctl", "unview theirs\n")


def test_a_job_runs_as_its_user_and_opens_files_as_that_user(cluster, other):
    def run(*lines):
        job = other.read("wait/clone").decode().strip()
        other.write(f"proc/{job}/ctl", "".join(f"{line}\n" for line in ("dir /", *lines)))
        return other.read(f"proc/{job}/stdout").decode()

    user = pwd.getpwnam(OTHER)
    assert run("sh id -u; id -G") == f"{user.pw_uid}\n{user.pw_gid}\n"
    refused(run, "stdin /etc/shadow", "exec cat")
    refused(run, f"stdout {cluster.dir}/planted", "exec echo")
    assert run(f"sh ls {cluster.dir}/a/state {cluster.dir}/root/state 2>&1").count("denied") == 2


def test_an_admin_may_end_a_job_but_not_run_a_command_as_its_user(cluster, owner):
    job = start(owner)
    refused(cluster.write, f"proc/{job.id}/ctl", "exec id\n")
    cluster.write(f"proc/{job.id}/ctl", "kill\n")
    assert job.wait() == 143


@pytest.mark.parametrize("name", [OWNER, "root"])
def test_nobody_can_attach_as_somebody_else(cluster, monkeypatch, name):
    with acting_as(OTHER):
        refused(Session, cluster.socket(), name)
    monkeypatch.setenv("UEM_CERT", str(cluster.certificates[OTHER]))
    refused(Session, cluster.info("nodes/a")["addr"], name)


def test_an_announcement_alone_earns_no_trust(cluster):
    async def announce(address):
        ours = Credentials(cluster.certificates[OWNER]).cluster
        impostor = Discovery(["127.0.0.1"])
        await impostor.start(Announcement("top", "registry", ours, 9, (address,)), lambda: None)
        await asyncio.to_thread(eventually, lambda: "cannot join top" in cluster.log("root"))
        await impostor.close()

    with Cluster(nodes=1, mount=False) as strangers:
        asyncio.run(announce(strangers.info()["addr"]))
        assert strangers.ls("nodes") == ["n1"]
    assert cluster.info()["parent"] == ""


def test_one_users_limits_leave_others_unharmed(cluster, owner):
    with over_socket(cluster, OTHER) as api:
        for _ in range(MAX_IDLE_PER_USER):
            api._session.read_file("queue/clone")
        with pytest.raises(OSError, match="jobs with no command") as refusal:
            api.read("queue/clone")
        assert refusal.value.errno == errno.EDQUOT
        assert start(owner, ("exec", "true")).wait() == 0
        api.write(f"proc/query/user={OTHER}/ctl", "release\n")
    sockets = [socket.socket(socket.AF_UNIX) for _ in range(MAX_CONNECTIONS_PER_USER)]
    try:
        with acting_as(OTHER):
            for each in sockets:
                each.connect(cluster.socket())
            with pytest.raises(OSError, match="connections here"):
                cluster.connect()
        over_socket(cluster, OWNER).close()
    finally:
        for each in sockets:
            each.close()


def test_an_owner_cannot_undo_an_admins_stop_or_priority(cluster, owner):
    job = owner.job(owner.read("queue/begin=+1h/priority=3/clone").decode().strip())
    job.ctl("dir", "/")
    job.exec("true")
    job.set("priority=4")
    cluster.write(f"proc/{job.id}/ctl", "stop\nset priority=-1\n")
    job.stop()
    refused(job.start)
    refused(job.set, "priority=5")
    refused(owner.write, "policy/ctl", "stop\n")
    job.set("begin=")
    cluster.write(f"proc/{job.id}/ctl", "start\n")
    assert job.wait() == 0
    refused(cluster.write, f"proc/{job.id}/ctl", "requeue\n")
    job.requeue()
    assert job.wait() == 0 and job.info()["attempt"] == "2"
