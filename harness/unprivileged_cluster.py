"""A cluster that a user without root has brought up, on a host that the harness has made."""

import os
import shutil
import subprocess
import tempfile

import psutil

from harness.cluster import TIMEOUT_S, UEM, Cluster, compile_package
from harness.unprivileged import USER
from uemfs.daemon.local.directory import ClusterDirectory


class UnprivilegedCluster(Cluster):
    """`uem` and `run` act as that user; `read`, `info` and the like look on as root.

    `prefix` is the words that put a command on the host, as the user.
    """

    def __init__(self, prefix, *options):
        self.directory = ClusterDirectory(tempfile.mkdtemp(prefix="uem-", dir="/tmp"))
        self.dir, self.scratch = self.directory.path, self.directory.path / "tmp"
        self.scratch.mkdir()
        for path in self.dir, self.scratch:
            shutil.chown(path, USER)
        self._prefix, self.options = prefix, options

    def __enter__(self):
        compile_package()
        return self

    def __exit__(self, *_):
        try:
            if self.directory.is_ours():
                self.down()
            self.check_logs()
        finally:
            shutil.rmtree(self.dir)

    def up(self, status=0):
        options = "--no-mount", f"--dir={self.dir}", "--set=kill_grace=1s", *self.options
        return self.uem("up", *options, status=status)

    def down(self):
        self.uem("down", f"--dir={self.dir}")

    def run(self, *argv, status=0, input="", timeout_s=TIMEOUT_S):
        places = {"HOME": self.dir, "TMPDIR": self.scratch, "UEM_ADDR": self.socket()}
        done = subprocess.run(
            [*self._prefix, "env", "--chdir=/", *map(str, argv)],
            env={"PATH": os.environ["PATH"], **places},
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout_s,
        )
        assert status in (None, done.returncode) and "Traceback" not in done.stderr, done
        return done

    def uem(self, *arguments, **options):
        return self.run(UEM, *arguments, **options)

    def submit(self, terms, script, *options):
        return self.uem(
            "submit", f"--on={terms}", *options, "--", "sh", "-c", script
        ).stdout.strip()

    def kill_root(self):
        config = str(self.directory.config("root"))
        [root] = (
            it for it in psutil.process_iter(["cmdline"]) if config in (it.info["cmdline"] or ())
        )
        root.kill()
        psutil.wait_procs([root], TIMEOUT_S)

    def start_root(self):
        script = '"$0" registry --config "$1" >> "$2" 2>&1 &'
        self.run("sh", "-c", script, UEM, self.directory.config("root"), self.directory.log("root"))

    def leftovers(self):
        """The directories of provided daemons."""
        return list(self.scratch.glob("uemfs-node-*"))


def assert_keys_are_private(cluster):
    files = [path for path in cluster.dir.rglob("*") if path.is_file()]
    secret = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert any(cluster.scratch in path.parents for path in secret)
    assert [path for path in secret if path.stat().st_mode & 0o077] == []
    for process in psutil.process_iter(["username", "cmdline", "environ"]):
        if process.info["username"] == USER:
            assert "PRIVATE KEY" not in str(process.info)
