"""Certificates that are confined to a part of the tree, and attach names that give one."""

import errno
import getpass
import json
import os
import stat
from contextlib import closing, contextmanager
from unittest import mock

import pytest

from harness.ninep_wire import Wire
from uemfs.client.session import Session
from uemfs.ninep import codec
from uemfs.peer import tls
from uemfs.tree.confined import PLACES, VERBS
from uemfs.verbs.tables import TABLES

ME = getpass.getuser()
MOS = "proc/query/os=mos"  # the nodes a, b and c
SWEEP = "proc/query/name=shared-sweep"
UNLISTED = (
    *("clone", ".submit", ".run", ".query", "query", "self", "...", "why", "peer", "loans", "cwd"),
    *("policy", "metrics", "proc", "wait", "events", "blocked", "user", "errors"),
)


@pytest.fixture
def issue(cluster, tmp_path):
    def issue(role, *options, user=ME):
        where = "--dir", cluster.dir / "certs", "--out", tmp_path / f"{user}.pem"
        return cluster.uem("cert", role, user, *where, *options).stdout.strip()

    return issue


@contextmanager
def holding(cluster, certificate):
    with mock.patch.dict(os.environ, UEM_CERT=certificate):
        session = Session(cluster.info()["addr"].split(",")[0], patience_s=0)
    with closing(session):
        yield session


def refusal(action, *arguments):
    with pytest.raises(OSError) as caught:
        action(*arguments)
    return caught.value.errno


def named(cluster, name, *commands, on=""):
    return cluster.start(f"tag name={name}", *commands, on=on)


def reachable(session, path, names, depth):
    """Every file and directory that it can walk to, by those names and the listed ones."""
    found, listed = {}, dict(session.listdir(path))
    for name in {*names, *listed}:
        try:
            mode = found[f"{path}/{name}"] = session.repeat(lambda it: it.mode(f"{path}/{name}"))  # noqa: B023
        except (FileNotFoundError, PermissionError):
            continue
        if stat.S_ISDIR(mode) and depth and name in ("a", *listed.keys() - {"b", "c"}):
            found |= reachable(session, f"{path}/{name}", names, depth - 1)
    return found


def test_the_tables_allow_only_what_exists():
    assert set(VERBS) <= {verb for table in TABLES.values() for verb in table}
    assert {kind for place in PLACES.values() for kind in place.values()} == {
        *PLACES.keys() - {"top"},
        "file",
        "ctl",
    }


@pytest.mark.parametrize("part", [MOS, "cloud/os=mos", SWEEP, "nodes/a", "proc/{inside}"])
def test_no_name_or_verb_leads_out(cluster, issue, part):
    inside = named(cluster, "shared-sweep", "sh echo shared; sleep 600", on="name=a")
    outside = named(cluster, "private", "exec sleep 600", on="name=d")
    part, before = part.format(inside=inside), cluster.ls("proc")
    with closing(Session(cluster.socket())) as free:
        names = {name for it in ("", f"proc/{inside}", MOS) for name, _ in free.listdir(it)}
    names = names - {*cluster.ls("proc"), "b", "c"} | {*UNLISTED, outside, "d", "root"}
    with holding(cluster, issue("admin", "--path", part)) as session:
        # A bare word is a term, so a query has directories of many names. Its files count.
        found = reachable(session, part, names | {"kind=registry"}, 1)
        found |= reachable(session, "", names, 0) | reachable(session, "proc", names, 0)
        files = {path for path, mode in found.items() if stat.S_ISREG(mode)}
        assert {it for it in files if not it.startswith(f"{part}/")} == {"/errors", "/user"}
        assert f"{part}/info" in files
        for path in found:
            name = path.rpartition("/")[2]
            assert name not in (outside, "...", "kind=registry", "self", ".submit", ".run"), path
            assert path not in files or name not in ("clone", "stdin", "why", "metrics"), path
            if path in files and name in ("info", "status", "jobs"):
                words = session.read_file(path).decode().split()
                assert not {outside, f"id={outside}", "d", "name=d", "name=root"} & set(words), path
            elif path in files and name != "ctl":
                assert refusal(session.open, path, os.O_WRONLY) == errno.EACCES, path
        for path in f"proc/{outside}", "nodes/d", "peer/link", "cloud/clone", "policy/info":
            for way in "", f"{part}/", f"{part}{'/..' * 9}/", f"{part}/.../":
                assert refusal(session.stat, way + path) in (errno.EACCES, errno.ENOENT)
        for verb in {verb for table in TABLES.values() for verb in table} - set(VERBS):
            for line in f"{verb} x=1\n", f'["{verb.upper()}"]\n', verb:
                assert refusal(session.write_file, f"{part}/ctl", line.encode()) == errno.EACCES
        assert refusal(session.write_file, f"{part}/ctl", b"drain --move\n") == errno.EACCES
    # What earlier tests have released may go meanwhile.
    assert {inside, outside} <= set(cluster.ls("proc")) <= set(before)
    assert cluster.info(f"proc/{outside}")["state"] == "running"


def test_a_sweep_is_shared(cluster, issue):
    with holding(
        cluster, certificate := issue("user", "--path", "proc/query/name=lent")
    ) as session:
        assert session.read_file("proc/query/name=lent/status") == b""
        job, other = named(cluster, "lent", "sh echo hi; sleep 600"), named(cluster, "kept")
        cluster.await_info(f"proc/{job}", state="running")
        refusal(cluster.read, "proc/query/secret=1/info")
        assert b"secret" not in session.read_file("errors")

        env = {"UEM_CERT": certificate, "UEM_ADDR": session.address}
        assert [it["id"] for it in json.loads(cluster.uem("ps", "--json", env=env).stdout)] == [job]
        assert "confined" in cluster.uem("run", "true", env=env, status=None).stderr
        assert "no" in cluster.uem("kill", other, env=env, status=1).stderr

        with session.open(f"proc/{job}/ctl", os.O_WRONLY) as ctl:
            ctl.write(b"tag note='a \"b\"'\n")
            assert cluster.info(f"proc/{job}")["note"] == 'a "b"'
            assert refusal(ctl.write, b"tag NAME=mine\n") == errno.EACCES
            cluster.write(f"proc/{job}/ctl", "tag name=taken-back\n")
            assert refusal(ctl.write, b"kill\n") == errno.ENOENT
        cluster.write(f"proc/{job}/ctl", "tag name=lent\n")
        cluster.uem("kill", job, env=env)
        assert cluster.uem("logs", job, env=env).stdout == "hi\n"
    assert cluster.info(f"proc/{other}")["state"] == "new"


def test_it_only_narrows_and_a_renewal_never_widens(cluster, issue):
    if os.geteuid() == 0:  # or the cluster serves only its own user, who is its admin
        with holding(cluster, issue("user", "--path", MOS, user="nobody")) as session:
            assert refusal(session.write_file, f"{MOS}/a/ctl", b"resume\n") == errno.EACCES
    issue("admin")
    issue("admin", "--renew", "--path", MOS, "--read-only")
    certificate = issue("admin", "--renew", "--users", "someone")
    assert f"path=/{MOS}\naccess=read\n" in cluster.uem("cert", "show", certificate).stdout
    with holding(cluster, certificate) as session:
        assert session.read_file(f"{MOS}/a/status").startswith(b"a up")
        assert refusal(session.write_file, f"{MOS}/a/ctl", b"drain\n") == errno.EROFS
    # Release 0.1.0 refuses every other format than 1.
    assert "uemfs:format:1" not in tls.uris_of(tls.Credentials(certificate).identity)
    os.remove(certificate)
    lost = "admin", ME, "--renew", "--dir=../certs", "--out", certificate
    assert "differ in scope" in cluster.uem("cert", *lost, status=1).stderr
    for path in "", "peer", "nodes/../proc", "proc/query/cpus=", "nodes/a/...":
        assert "--path" in cluster.uem("cert", "user", ME, "--path", path, status=2).stderr


def test_a_watcher_takes_no_output_from_the_owner(cluster, issue):
    job = cluster.start("transient", "exec seq 400000")
    with holding(cluster, issue("user", "--path", f"proc/{job}")) as session:
        seen = session.read_file(f"proc/{job}/stdout").decode()
    assert seen.endswith("\n400000\n") and cluster.read(f"proc/{job}/stdout") == seen


def test_an_attach_name_gives_a_live_part(cluster):
    def attached(aname):
        wire = Wire(cluster.socket(), codec.LINUX, aname=aname)
        return wire, wire.socket

    def status(wire, path):
        return bytes(wire.call(codec.TREAD, wire.open(path), 0, 4096)[0]).decode()

    wire, socket = attached("/proc/query/name=by-aname/")
    with socket:
        assert status(wire, "status") == ""
        job = named(cluster, "by-aname")
        assert status(wire, "../../status").startswith(f"{job} new")
        cluster.write(f"proc/{job}/ctl", "release\n")
    wire, socket = attached("ro:cloud/os=mos/num=2")
    with socket:
        assert [line[0] for line in status(wire, "status").splitlines()] == ["a", "b", "c"]
        assert wire.refusal(codec.TLOPEN, wire.walk("clone"), codec.READ_ONLY) == errno.EROFS
        assert wire.refusal(codec.TLOPEN, wire.walk("a/ctl"), codec.WRITE_ONLY) == errno.EROFS
    wire, socket = attached(None)
    with socket:
        wrong = {"views/phys/mos": errno.ENOENT, "info": errno.ENOTDIR, "proc/..": errno.EINVAL}
        assert {aname: wire.refusal(*wire.attach(aname)) for aname in wrong} == wrong
