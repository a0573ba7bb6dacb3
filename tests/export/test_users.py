"""Whose rights an export is served and used with, and what other users can learn of it."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from harness.cluster import UEM
from harness.needs import need, need_program, need_root
from harness.unshared_cluster import bytes_sent
from harness.users import acting_as
from harness.waiting import eventually
from tests.mount.mounting import Mount
from uemfs.client.session import Session
from uemfs.daemon.local.processes import answers
from uemfs.export import wire
from uemfs.export.caller.server import ExportServer
from uemfs.export.message_file import MessageFile

OWNER, OTHER = "daemon", "nobody"  # every Linux system has them


@pytest.fixture(scope="module")
def mount(site):
    with Mount(site.scratch / "shared", site.socket(), "--allow-other") as mount:
        yield mount


def job_as(mount, name, directory, *commands):
    """All that the job prints, or the refusal of a command."""
    user = pwd.getpwnam(name)
    script = f"""set -e; cd {directory}; id=$(cat $ROOT/cloud/name=n1/clone); job=$ROOT/$id
        while read -r line; do echo "$line" > $job/ctl || exec tail -n 1 $ROOT/errors; done <<'END'
{chr(10).join(commands)}
END
        cat $job/stdout $job/stderr"""
    return mount.sh(script, user=user.pw_uid, group=user.pw_gid, extra_groups=[], cwd="/")


def test_a_shared_mount_serves_with_the_callers_rights_and_not_its_own(mount, here):
    shutil.chown(here, OWNER)
    (here / "roots").write_text("swordfish")
    (here / "roots").chmod(0o660)
    (here / "closed").mkdir(0o700)
    printed = job_as(mount, OWNER, here, "export .", "sh id -un; touch made; cat roots; ls closed")
    assert printed.startswith(f"{OWNER}\n") and printed.count("Permission denied") == 2
    assert (here / "made").owner() == OWNER
    assert "Permission denied" in job_as(mount, OWNER, here, "stage roots").splitlines()[-1]


def test_a_path_appears_where_the_user_could_make_none_and_gains_no_privileges(mount, here):
    script = "sh ls -d /etc/passwd; touch ../../x; grep NoNewPrivs /proc/self/status; pwd"
    printed = job_as(mount, OWNER, here, "export .", script)
    assert printed.startswith(f"/etc/passwd\nNoNewPrivs:\t1\n{here}\n") and "Read-only" in printed


def test_each_user_has_a_cache_of_their_own(site, mount, here):
    size = 1_000_000
    (here / "data").write_bytes(os.urandom(size))
    sent = []
    for name in OWNER, OTHER, OTHER:
        before = bytes_sent(site.hosts["root"])
        assert job_as(mount, name, here, "stage data", "exec stat -c %U data") == f"{name}\n"
        sent.append(round((bytes_sent(site.hosts["root"]) - before) / size))
    assert sent == [1, 1, 0]


def test_only_the_owner_exports_to_a_job_or_uses_an_export(site, here):
    with closing(Session(site.socket(), OWNER)) as owner:
        job = owner.read_file("clone").decode().strip()
        server = ExportServer(owner, "export", "/", [str(here)])
        server.start()
        for name in OTHER, "root":
            with closing(Session(site.socket(), name)) as other:
                own = other.read_file("clone").decode().strip()
                for target, sentence in (job, "belongs to"), (own, "has disconnected"):
                    with pytest.raises(OSError, match=sentence):
                        other.write_file(f"proc/{target}/ctl", f"borrow {server.name}\n".encode())
                with pytest.raises(OSError, match="has disconnected"):
                    MessageFile(other, f"loans/{server.name}", os.O_RDWR).ask(wire.CONTENTS)
        owner.write_file(f"proc/{job}/ctl", f"borrow {server.name}\n".encode())


@contextmanager
def personal_daemon(device_mode, *limits):
    """A lone node of an ordinary user, with its own copy of /dev/fuse, which cannot see `work`."""
    need_root()
    user = need_program("setpriv"), f"--reuid={OWNER}", f"--regid={OWNER}", "--clear-groups"
    need(not subprocess.run([*user, "unshare", "-Urm", "true"]).returncode, "user namespaces")
    # It may read anywhere, since the interpreter may lie in root's home.
    user += "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    with tempfile.TemporaryDirectory(prefix="uem", dir="/tmp") as name:
        path = Path(name)
        for directory in "devices", "hidden/work":
            (path / directory).mkdir(parents=True)
        for owned in path, path / "hidden/work":
            shutil.chown(owned, OWNER)
        (path / "node.toml").write_text('name = "solo"\nstate = "state"\nsocket = "socket"\n')
        apart = f"""mount -t tmpfs none devices; mknod -m {device_mode} devices/fuse c 10 229
            mount --bind devices/fuse /dev/fuse; mount -t tmpfs -o mode=755 none hidden
            exec "$@" """
        node = UEM, "node", "--config", path / "node.toml"
        argv = "unshare", "--mount", "--net", "sh", "-ec", apart, "-", *limits, *user, *node

        def run(*arguments):
            command = *user, UEM, "run", "--addr", path / "socket", *arguments
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            return subprocess.run(command, cwd=path / "hidden/work", timeout=60, **options)

        with subprocess.Popen(argv, cwd=path) as daemon:
            try:
                eventually(lambda: answers(path / "socket"))
                yield run, path / "hidden/work"
                eventually(lambda: not list(path.glob("state/borrowed/*~*")))
            finally:
                daemon.terminate()


def test_an_ordinary_users_daemon_exports_in_a_user_namespace():
    with personal_daemon("666") as (run, here):
        ran = run("--export", "sh", "-c", "id -un > made")
        assert ran.stderr == "" and (here / "made").read_text() == f"{OWNER}\n"


def test_without_the_fuse_device_it_says_so_and_still_stages():
    with personal_daemon("600") as (run, here):
        ran = run("--export", "true")
        assert ran.returncode == 126 and "`export` needs /dev/fuse" in ran.stderr
        (here / "data").write_text("staged")
        ran = run("--with", "data", "sh", "-c", "cat data; mkdir -p a/b; chmod 0 a")
        assert (ran.stdout, ran.stderr) == ("staged", "")


@pytest.fixture
def export_at(site, here, monkeypatch):
    """Start a user's script on n1, as from a caller that has the directory at another place."""

    def start(name, place, script):
        def moved(*arguments):
            return claim(*arguments).replace(bytes(here), os.fsencode(place))

        monkeypatch.setattr(ExportServer, "_claim", moved)
        with acting_as(name):
            job = stack.enter_context(site.connect()).allocate("name=n1")
        job.ctl("export", here)
        job.ctl("dir", place)
        job.exec("sh", "-c", script)
        return job

    claim = ExportServer._claim
    with ExitStack() as stack:
        yield start


@pytest.fixture
def shared(site, here):
    """A directory that the nodes have too, and that is like /tmp."""
    (path := site.scratch / here.parent.name).mkdir()
    path.chmod(0o1777)
    return path


def test_a_node_may_lack_even_the_first_name_of_the_path(export_at, here):
    (here / "file").write_text("mine\n")
    elsewhere = f"/{here.parent.name}/work"
    job = export_at(OWNER, elsewhere, "cat file; pwd; ls -d /etc/passwd /bin/sh")
    assert job.stdout().decode() == f"mine\n{elsewhere}\n/bin/sh\n/etc/passwd\n"
    assert not os.path.exists(os.path.dirname(elsewhere))


def test_the_names_in_a_directory_that_the_user_may_not_list_stay_unknown(export_at, shared):
    (shared / "swordfish").mkdir()
    shared.chmod(0o711)
    printed = export_at(OTHER, shared / "new", "ls ..; cat /proc/self/mountinfo").stdout()
    assert printed.startswith(b"new\n") and b"swordfish" not in printed


def test_a_path_does_not_lead_through_another_users_process(site, export_at, shared):
    (closed := shared / "closed").mkdir(0o700)
    (closed / "open").mkdir()
    (closed / "open").chmod(0o777)
    (shared / "link").symlink_to(f"/proc/{site.spawn('cat', cwd=closed / 'open').pid}/cwd")
    with pytest.raises(OSError, match="Permission denied"):
        export_at(OTHER, shared / "link/new", "true")
    assert not any((closed / "open").iterdir())


def test_a_placeholder_goes_with_its_last_user_though_its_makers_shepherd_died(export_at, shared):
    first = export_at(OWNER, shared / "new", "echo $PPID; exec sleep 99")
    second = export_at(OTHER, shared / "new", "read line; ls $PWD")
    os.kill(int(next(first.stream())), signal.SIGKILL)
    assert first.wait() == 255
    eventually(lambda: _is_awaited(shared / "new"))
    second.feed(b"go on\n")
    assert second.wait() == 0
    eventually(lambda: os.listdir(shared), lambda names: not names)


def _is_awaited(path):
    locks = Path("/proc/locks").read_text().splitlines()
    return any("->" in line and f":{path.stat().st_ino} " in line for line in locks)


def test_where_user_namespaces_are_refused_it_says_so():
    jail = 'mount --rbind / devices; exec chroot devices "$@"'  # Linux refuses them in a chroot
    with personal_daemon("666", "sh", "-ec", jail, "-") as (run, _):
        ran = run("--export", "true")
        assert ran.returncode == 126 and "need a user namespace" in ran.stderr
