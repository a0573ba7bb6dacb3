"""A cluster of real daemons for a test.

    with Cluster("name=a cpus=4", "name=b", settings={"lost_after": "3s"}, mount=False) as cluster:
        job = cluster.start("sh echo hello", on="name=a", via="b")
        assert cluster.read(f"proc/{job}/stdout") == "hello\\n"

`via` names the server to ask. benchmarks/cluster.py has the arguments, and `socket`, `connect`,
`environment`, `daemons`, `kill`, `restart`, `down` and `up`.
"""

import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from benchmarks.cluster import UEM, LocalCluster
from tests.support.needs import need_fuse
from tests.support.waiting import eventually
from uemfs.client.job import hold
from uemfs.client.text import parse_info
from uemfs.daemon.local.plan import ROOT

_README = (Path(__file__).parents[2] / "README.md").read_text().replace("\\\n", "")
README_OPTIONS = shlex.split(re.search(r"^\$ uem up (.*) -- bash$", _README, re.MULTILINE)[1])
TIMEOUT_S = 60

_SIGNS_OF_BUGS = ("Traceback (most recent call last)", "was never awaited", "Fatal Python error")


class Cluster(LocalCluster):
    """Leaving it ends all that it started, and fails if a log holds a traceback."""

    instruments = (Path(__file__).with_name("blocking.py"),)

    def __enter__(self):
        self._children = []
        super().__enter__()
        self.scratch = self.dir / ".scratch"  # where commands run; any user may write here
        self.scratch.mkdir()
        self.scratch.chmod(0o1777)
        return self

    def __exit__(self, *_):
        try:
            self.end_children()
            self.down()
            self.check_logs()
        finally:
            self._remove()

    @property
    def root(self):
        need_fuse()
        return super().root

    def read(self, path, via=ROOT):
        with self.connect(via, patience_s=0) as api:
            return api.read(path).decode(errors="surrogateescape")

    def write(self, path, data, via=ROOT, append=False):
        """Text is sent as it is, so end a command with a newline."""
        with self.connect(via, patience_s=0) as api:
            api.write(path, data, append=append)

    def ls(self, path="", via=ROOT):
        with self.connect(via, patience_s=0) as api:
            return sorted(api.ls(path))

    def info(self, path="", via=ROOT):
        """The `info` file of that directory, as a dict."""
        return parse_info(self.read(f"{path}/info", via).encode(errors="surrogateescape"))

    def start(self, *commands, on="", via=ROOT, directory="wait", home=None):
        """The id of a new detached job that has been sent those ctl commands.

        With `home`, that server is its home, as if it had been cut off at the time.
        """
        if home:
            with self.connect(home, patience_s=0) as api:
                (held := hold(api._session, directory, on)).detach()
        job = held.id if home else self.read(f"{directory}/{on}/clone", via).strip()
        if commands:
            self.write(f"proc/{job}/ctl", "".join(f"{line}\n" for line in commands), via)
        return job

    def wait(self, job, via=ROOT):
        return int(self.read(f"proc/{job}/wait", via))

    def await_info(self, path, via=ROOT, **wanted):
        """Wait until that directory's `info` has those values, and return it."""
        pairs = {key: str(value) for key, value in wanted.items()}.items()
        return eventually(lambda: self.info(path, via), lambda info: pairs <= info.items())

    def await_blocked(self, path, count=1, via=ROOT):
        """Wait until that many requests for a file whose path ends so are blocked."""
        eventually(lambda: self.read("blocked", via).count(path), lambda seen: seen >= count)

    def await_idle(self):
        """Wait until every node is up with all its CPUs free."""

        def busy():
            with self.connect(patience_s=0) as api:
                nodes = api.nodes()
            return [n for n in nodes if n["state"] != "up" or n["cpus_free"] != n["cpus"]]

        eventually(busy, lambda nodes: not nodes)

    def spawn(self, *argv, via=ROOT, env=None, **options):
        """A Popen with text pipes and its own process group, which `clear` ends."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        text = {"errors": "surrogateescape"} if options.pop("text", True) else {}
        variables = self.environment | {"UEM_ADDR": self.socket(via), "LC_ALL": "C.UTF-8"}
        options = pipes | text | {"cwd": self.scratch, "process_group": 0} | options
        self._children.append(subprocess.Popen(argv, env=variables | (env or {}), **options))
        return self._children[-1]

    def uem(self, *arguments, input=None, status=0, **options):
        """The CompletedProcess of a `uem` command, which must exit with `status` (None: any)."""
        return finish(self.spawn(UEM, *map(str, arguments), **options), status, input)

    def spawn_sh(self, script, shell="bash", **options):
        """Start a script in the mount's root. It stops at its first failure."""
        env = {"UEM_ROOT": str(self.root), "SCRATCH": str(self.scratch)} | options.pop("env", {})
        return self.spawn(shell, "-ec", f'cd "$UEM_ROOT"; {script}', env=env, **options)

    def sh(self, script, shell="bash", status=0, **options):
        """All that such a script prints, errors included."""
        child = self.spawn_sh(script, shell, stderr=subprocess.STDOUT, **options)
        return finish(child, status).stdout

    def log(self, name):
        return self.directory.log(name).read_text(errors="replace")

    def check_logs(self):
        for path in (*self.dir.glob("*/log"), *self.dir.glob("mount.log")):
            text = path.read_text(errors="replace")
            starts = [text.index(sign) for sign in _SIGNS_OF_BUGS if sign in text]
            assert not starts, f"{path}:\n{text[max(min(starts) - 300, 0) :][:6000]}"

    def clear(self):
        """End the programs and jobs that are left, and wait until the nodes are free."""
        self.end_children()
        with self.connect(patience_s=0) as api:
            for job in api.jobs("state=new,queued,running,stopped"):
                with suppress(FileNotFoundError):  # it may have been held by one of the programs
                    api.job(job["id"]).release()
        self.await_idle()

    def end_children(self):
        while self._children:
            with suppress(BrokenPipeError), self._children.pop() as child:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)


class SharedCluster(Cluster):
    """For a fixture that outlasts one test: tests/conftest.py clears it after each that uses it."""


def finish(child, status=0, input=None):
    """Wait for a child of `Cluster.spawn`, and check how it ended."""
    stdout, stderr = child.communicate(input, timeout=TIMEOUT_S)
    assert status in (None, child.returncode), f"status {child.returncode}: {stdout!r} {stderr!r}"
    assert _SIGNS_OF_BUGS[0] not in str(stderr), stderr
    return subprocess.CompletedProcess(child.args, child.returncode, stdout, stderr)
