"""A cluster of real daemons on this machine, for the length of a `with` block."""

import compileall
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self
from unittest import mock

import psutil

import uemfs
from uemfs.daemon.local import mounting, processes
from uemfs.daemon.local.directory import ClusterDirectory
from uemfs.daemon.local.plan import ROOT

UEM = str(Path(sys.executable).with_name("uem"))
INSTRUMENTS = Path(__file__).with_name("instruments")


class LocalCluster:
    """`uem up --dir` in a new directory, and `uem down`.

        with LocalCluster("name=a os=mos cpus=4", nodes=2, settings={"lost_after": "3s"}) as c:
            subprocess.run([UEM, "run", "true"], env=c.environment)

    Each of `described` is a `--node`; `nodes` adds plain ones; `options` go to `uem up` as is.
    """

    instruments: Sequence[Path] = ()  # Python files that each daemon runs before it starts

    def __init__(
        self,
        *described: str,
        nodes: int = 0,
        racks: int = 0,
        settings: Mapping[str, object] | None = None,
        mount: bool = True,
        options: Sequence[str] = (),
    ) -> None:
        self._arguments = [
            *(f"--node={tags}" for tags in described),
            *(f"--set={key}={value}" for key, value in (settings or {}).items()),
            *([f"--nodes={nodes}"] if nodes else []),
            *([] if mount else ["--no-mount"]),
            f"--racks={racks}",
            *options,
        ]
        self._restarted: list[processes.Child] = []

    def __enter__(self) -> Self:
        _compile()
        # Not under TMPDIR, which may be too long for a socket's path.
        self.directory = ClusterDirectory(tempfile.mkdtemp(prefix="uem-", dir="/tmp"))
        self.dir = self.directory.path
        self.dir.chmod(0o755)
        try:
            self.up()
        except BaseException:
            self._remove()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.down()
        finally:
            self._remove()

    def up(self) -> None:
        self._manage("up", *self._arguments)

    def down(self) -> None:
        """The records stay, for another `up`."""
        self._manage("down")
        while self._restarted:
            self._restarted.pop().process.wait()

    @property
    def root(self) -> Path:
        """Where the tree is mounted."""
        if not mounting.is_mounted(self.directory.default_mount):
            raise RuntimeError("this cluster has no mount")
        return self.directory.default_mount

    @property
    def environment(self) -> dict[str, str]:
        """Ours, with `uem` on the PATH, and leading to this cluster and to no other."""
        others = "UEM_", "COLUMNS", "LINES"
        variables = {key: value for key, value in os.environ.items() if not key.startswith(others)}
        variables |= dict.fromkeys(("XDG_STATE_HOME", "XDG_CONFIG_HOME"), str(self.dir / ".xdg"))
        variables["PATH"] = f"{os.path.dirname(UEM)}{os.pathsep}{os.environ['PATH']}"
        variables["UEM_ADDR"] = self.socket()
        if mounting.is_mounted(self.directory.default_mount):
            variables["UEM_ROOT"] = str(self.directory.default_mount)
        return variables

    def socket(self, server: str = ROOT) -> str:
        return str(self.directory.socket(server))

    def connect(self, server: str = ROOT, **options: float) -> uemfs.Cluster:
        return uemfs.connect(self.socket(server), **options)

    def daemons(self) -> dict[str, psutil.Process]:
        """Those that are alive, by name."""
        return {daemon.name: daemon.process for daemon in processes.daemons_in(self.directory)}

    def kill(self, name: str) -> None:
        """SIGKILL that daemon alone, and wait until it is gone."""
        process = self.daemons()[name]
        process.kill()
        if not processes.wait_until(lambda: processes.is_gone(process), 30):
            raise RuntimeError(f"{name} outlived SIGKILL")

    def restart(self, name: str, patience_s: float = 60) -> None:
        """Start it again, after a `kill` if it lives. It answers, but may have yet to join."""
        if name in self.daemons():
            self.kill(name)
        kind = "registry" if (self.dir / f"certs/registry-{name}.pem").exists() else "node"
        arguments = [kind, "--config", str(self.directory.config(name))]
        with mock.patch.dict(os.environ, self._instrumenting()):
            child = processes.Child(arguments, self.directory.log(name))
        self._restarted.append(child)
        socket = self.directory.socket(name)
        if not processes.wait_until(lambda: child.died() or processes.answers(socket), patience_s):
            raise RuntimeError(f"{name} does not answer")
        if child.died():
            raise RuntimeError("\n".join([f"{name} did not start:", *child.last_words(30)]))

    def _instrumenting(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, [str(INSTRUMENTS), os.environ.get("PYTHONPATH")]))
        files = os.pathsep.join(map(str, self.instruments))
        return {"PYTHONPATH": path, "UEM_INSTRUMENT": files} if files else {}

    def _manage(self, *arguments: str) -> None:
        command = [UEM, *arguments, f"--dir={self.dir}"]
        environment = self.environment | self._instrumenting()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)

    def _remove(self) -> None:
        if not mounting.is_mounted(self.directory.default_mount):
            shutil.rmtree(self.dir, ignore_errors=True)


@functools.cache
def _compile() -> None:
    """As pip does. In a checkout under PYTHONDONTWRITEBYTECODE, every process would do it anew."""
    package = Path(uemfs.__file__).parent
    for directory in (package, package / "policies", package / "registry"):
        compileall.compile_dir(directory, quiet=2)
