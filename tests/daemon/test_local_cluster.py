"""`uem up` and `uem down`, as a user runs them."""

import os
import pty
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from harness.needs import need_fuse, need_program, need_root
from harness.waiting import eventually
from uemfs.daemon.local.mounting import is_mounted
from uemfs.daemon.local.processes import UEM, answers, is_gone, tree_at

SLEEPER = b"sh echo $$; exec sleep 600\n"


class Place:
    """A home for one user's clusters, short enough for sockets."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="uem", dir="/tmp"))
        self.dir = self.home / "uemfs" / "local"
        self.environment = {
            "PATH": os.defpath,
            "XDG_STATE_HOME": str(self.home),
            "XDG_CONFIG_HOME": str(self.home),
            "TMPDIR": str(self.home),
        }

    def start(self, line, *prefix, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        argv = [*prefix, *UEM, *shlex.split(line)]
        return subprocess.Popen(argv, env=self.environment, **(pipes | options))

    def uem(self, line, *prefix, status=0):
        with self.start(line, *prefix) as process:
            out, error = process.communicate()
        assert process.returncode == status, error
        return out, error

    def read(self, path):
        with tree_at(self.dir / "root" / "socket") as tree:
            return tree.read_file(path).decode()

    def info(self, path):
        return dict(line.split("=", 1) for line in self.read(f"{path}/info").splitlines())

    def sleeper_on(self, node):
        """The process of a job that runs until it is killed."""
        with tree_at(self.dir / "root" / "socket") as tree:
            job = tree.read_file(f"cloud/name={node}/clone").decode().strip()
            tree.write_file(f"proc/{job}/ctl", SLEEPER)
            return psutil.Process(int(tree.open(f"proc/{job}/stdout", os.O_RDONLY).read(0, 99)))

    def kill(self, node):
        process = psutil.Process(int(self.info(f"nodes/{node}")["pid"]))
        process.kill()
        eventually(lambda: is_gone(process))

    def processes(self):
        """All that descend from this place's commands, and have kept their environment."""
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("XDG_STATE_HOME") == str(self.home)
        ]


@pytest.fixture
def place():
    place = Place()
    yield place
    try:
        eventually(place.processes, lambda left: not left, timeout_s=10)
        assert str(place.home) not in Path("/proc/self/mounts").read_text()
    finally:
        for record in place.home.glob("**/.cluster"):
            place.start(f"down --dir {record.parent}").communicate()
        shutil.rmtree(place.home)


def test_a_command_runs_in_a_cluster_that_then_vanishes(place):
    need_fuse()
    script = 'ls "$UEM_ROOT/nodes"; uem run --on os=mos -- printenv UEM_NODE; exit 7'
    line = f"up --nodes 1 --node 'name=a os=mos' -- sh -c {shlex.quote(script)}"
    assert place.uem(line, status=7) == ("a\nn1\na\n", "")
    assert list(place.home.iterdir()) == []


def test_a_missing_command_is_127(place):
    _, error = place.uem("up --nodes 0 --no-mount -- no-such-program", status=127)
    assert "'no-such-program'" in error


def test_the_default_cluster_stays_up_and_keeps_its_records(place):
    assert place.uem("up --no-mount") == (f"export UEM_ADDR={place.dir}/root/socket\n", "")
    assert "already up" in place.uem("up", status=1)[1]
    job = place.uem("submit -- echo kept")[0].strip()
    place.uem(f"wait {job}")
    place.uem("down")
    assert place.processes() == []
    assert place.uem(f"up --no-mount --dir {place.dir} -- uem logs {job}")[0] == "kept\n"


def test_the_nodes_are_those_of_the_latest_command_line(place):
    place.uem(f"up --no-mount --dir {place.dir} --node name=old -- true")
    assert place.uem(f"up --no-mount --dir {place.dir} -- uem ls nodes")[0] == "n1\n"
    back = f"up --no-mount --dir {place.dir} --node name=old -- uem run printenv UEM_NODE"
    assert place.uem(back)[0] == "old\n"


def test_down_ends_jobs_on_dead_restarted_and_stopped_nodes(place):
    place.uem("up --no-mount --node name=dead --node name=restarted --node name=stopped")
    jobs = [place.sleeper_on(node) for node in ("dead", "restarted", "stopped")]
    place.kill("dead")
    place.kill("restarted")
    os.kill(int(place.info("nodes/stopped")["pid"]), signal.SIGSTOP)
    with place.start("node --config=config.toml", cwd=place.dir / "restarted") as by_hand:
        eventually(lambda: answers(place.dir / "restarted" / "socket"))
        assert not any(map(is_gone, jobs))
        place.uem("down")
        assert by_hand.wait(10) == 0
    assert all(map(is_gone, jobs))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_reaches_the_command_and_all_is_taken_down(place, number):
    line = f"up --no-mount --dir {place.dir} -- sh -c 'echo up; exec sleep 600'"
    with place.start(line) as up:
        assert up.stdout.readline() == "up\n"
        job = place.sleeper_on("n1")
        up.send_signal(number)
        assert up.wait(60) == -number
    assert is_gone(job)


def test_even_sigkill_leaves_no_cluster(place):
    line = f"up --no-mount --dir {place.dir} -- sh -c 'echo up; exec cat'"
    with place.start(line, stdin=subprocess.PIPE) as up:
        assert up.stdout.readline() == "up\n"
        job = place.sleeper_on("n1")
        up.kill()
    eventually(lambda: is_gone(job))


def test_ctrl_c_in_an_interactive_shell_harms_nothing(place):
    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096)

    terminal, far_end = pty.openpty()
    place.environment |= {"PS1": "ready>", "HISTFILE": "/dev/null"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), far_end)
    line = f"up --no-mount -- {need_program('bash')} --norc"
    with place.start(line, need_program("setsid"), "--ctty", **streams) as up:
        try:
            expect(b"ready>")
            shell = psutil.Process(os.tcgetpgrp(terminal))
            eventually(lambda: shell.status() == psutil.STATUS_SLEEPING)  # or readline misses it
            os.write(terminal, b"\x03")
            expect(b"ready>")
            os.write(terminal, b"uem run -- expr 6 \\* 700; exit 3\n")
            expect(b"4200")
            assert up.wait(60) == 3
        finally:
            os.close(far_end)
            os.close(terminal)


def test_a_daemon_that_dies_at_start_is_reported(place):
    (place.dir / "n2").mkdir(parents=True)
    (place.dir / ".cluster").write_text("{}")
    (place.dir / "n2" / "state").write_text("a file, where a directory belongs")
    out, error = place.uem("up --nodes 2 --no-mount", status=1)
    assert out == ""
    assert error.startswith("uem up: n2 did not start; its log ends:\n")
    assert "Traceback" not in error
    assert place.processes() == []


def test_racks_and_a_second_cluster_with_the_same_names(place):
    place.uem("up --no-mount --racks 2 --nodes 2")
    assert [place.info(f"nodes/{node}")["parent"] for node in ("n1", "n2")] == ["rack1", "rack2"]
    inner, _ = place.uem("up --no-mount --node 'name=n1 twin' -- uem cat proc/query/twin/status")
    assert inner.startswith("n1 up")
    assert "twin" not in place.info("nodes/n1")
    place.uem("down")


def test_without_fuse_it_says_so_in_one_line(place):
    need_root()
    place.environment["UEM_ROOT"] = "/an/outer/cluster"
    hide = "mount -t tmpfs none /mnt; touch /mnt/null; mount --bind /dev/null /mnt/null"
    hide += "; mount -t tmpfs none /dev; touch /dev/null; mount --bind /mnt/null /dev/null"
    no_fuse = [need_program("unshare"), "--mount", "sh", "-ec", f'{hide}; exec "$@"', "sh"]
    out, error = place.uem("up -- sh -c 'uem run -- echo ${UEM_ROOT-unset}'", *no_fuse)
    assert out == "unset\n"
    assert error.count("\n") == 1 and "/dev/fuse" in error


def test_a_killed_mount_is_cleared_away(place):
    need_fuse()
    point = place.home / "a mount"
    out, _ = place.uem(f"up --nodes 0 --mount '{point}'")
    assert f"export UEM_ROOT='{point}'\n" in out
    processes = psutil.process_iter(["cmdline"])
    [mount] = (process for process in processes if str(point) in (process.info["cmdline"] or ()))
    mount.kill()
    eventually(lambda: is_gone(mount))
    place.uem("down")
    assert not is_mounted(point)


def test_a_mount_never_hides_files(place):
    (place.home / "precious").touch()
    assert "would hide" in place.uem(f"up --mount {place.home}", status=1)[1]


def test_other_users_reach_roots_sockets_but_not_its_secrets(place):
    need_root()
    place.home.chmod(0o755)
    place.uem("up --no-mount", "sh", "-c", 'umask 077; exec "$@"', "sh")
    probe = (
        "import os, socket; os.setuid(65534); socket.socket(socket.AF_UNIX).connect('n1/socket');"
        "print([os.access(path, os.R_OK) for path in ('certs', 'n1/log', 'n1')])"
    )
    seen = subprocess.run([sys.executable, "-c", probe], cwd=place.dir, capture_output=True)
    place.uem("down")
    assert (seen.stdout, seen.stderr) == (b"[False, False, True]\n", b"")


def test_down_names_a_directory_that_holds_no_cluster(place):
    assert f"no cluster in {place.dir}" in place.uem("down", status=1)[1]
