"""Bringing a local cluster up, and taking it down."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from uemfs.daemon import config
from uemfs.daemon.local import mounting, processes
from uemfs.daemon.local.directory import Directory, Record
from uemfs.daemon.local.plan import ROOT, Daemon
from uemfs.daemon.local.processes import Child, Running, wait_until

START_S = 60  # for each step of a start, on a machine that may be busy
HALT_S = 15  # beyond the jobs' grace time
GIVE_BACK_S = 120  # more, for a registry to collect output and return its allocations

_LOG_LINES = 8
_LATE = "they are still on their way"
_STARTS_PER_CPU = 4  # more at once would starve the heartbeats of those that are up


class Cluster:
    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.mount_failure = ""  # why the tree is not mounted, though that was asked for
        self.warnings: list[str] = []
        self._children: dict[str, Child] = {}
        self._starting: set[str] = set()
        self._mount: Child | None = None

    def check_down(self) -> None:
        if processes.daemons_in(self.directory):
            raise self.directory.in_use()

    def start(
        self, daemons: Sequence[Daemon], point: Path | None, mount_options: Sequence[str] = ()
    ) -> None:
        """Returns once all have joined and the mount answers. A failure leaves nothing running."""
        record = self.directory.read_record()
        self._unmount(record)
        providers = daemons[0].table.get("providers", {})
        if self._allocations() and providers != self._earlier_providers():
            self._halt_registries()  # the new root would not know how to give them back
        if point:
            mounting.prepare(point)
        names = [daemon.name for daemon in daemons if daemon.kind == "node"]
        record = Record(nodes=sorted({*record.nodes, *names}), mount=str(point) if point else None)
        self.directory.write_record(record)
        try:
            self.directory.populate(daemons)
            for daemon in daemons:
                self._launch(daemon.kind, daemon.name, self._check_alive)
            self._await("the root's socket", lambda: self._answers(ROOT))
            if point:
                address = str(self.directory.socket(ROOT))
                arguments = ["mount", str(point), "--addr", address, *mount_options]
                self._mount = Child(arguments, self.directory.mount_log)
            self._await_joining(daemons)
            self._forget_earlier(daemons)
            self._await_providers(providers)
            if point and self._mount:
                self._await_mount(point, self._mount)
        except BaseException:
            with suppress(OSError):  # it would hide the cause
                self.stop()
            raise

    def stop(self) -> None:
        """End every job, daemon and mount. The state stays."""
        record = self.directory.read_record()
        try:
            self._unmount(record)
        finally:
            # A node that had to be killed gets a second chance to end its jobs.
            left = self._halt_nodes(self._halt_nodes(record.nodes))
            self._halt_registries()
            for child in filter(None, (self._mount, *self._children.values())):
                child.died()  # reaps it
        self.directory.write_record(Record(nodes=left))
        if left:
            raise OSError(
                errno.EIO,
                f"{', '.join(left)} could not be halted, so jobs may still be running;"
                f" see {self.directory.log(left[0])}, and then run `uem down` again",
            )
        if held := self._allocations():
            raise OSError(
                errno.EIO,
                f"{', '.join(held)} could not be given back;"
                f" see {self.directory.log(ROOT)}, and then run `uem down` again",
            )

    def _launch(self, kind: str, name: str, check: Callable[[], None] = lambda: None) -> None:
        def has_room() -> bool:
            check()
            return sum(map(self._is_starting, self._children)) < room

        room = _STARTS_PER_CPU * len(os.sched_getaffinity(0))
        wait_until(has_room, START_S)
        arguments = [kind, "--config", str(self.directory.config(name))]
        self._children[name] = Child(arguments, self.directory.log(name))
        self._starting.add(name)

    def _is_starting(self, name: str) -> bool:
        if name in self._starting and (self._children[name].died() or self._answers(name)):
            self._starting.remove(name)
        return name in self._starting

    def _answers(self, name: str) -> bool:
        return processes.answers(self.directory.socket(name))

    def _check_alive(self) -> None:
        for name, child in self._children.items():
            if child.died():
                lines = "".join(f"\n  {line}" for line in child.last_words(_LOG_LINES))
                raise OSError(errno.EIO, f"{name} did not start; its log ends:{lines}")

    def _await(self, what: str, condition: Callable[[], object]) -> None:
        def holds() -> object:
            self._check_alive()
            return condition()

        if not wait_until(holds, START_S):
            raise OSError(errno.ETIMEDOUT, f"{what} did not answer within {START_S} s")

    def _await_joining(self, daemons: Sequence[Daemon]) -> None:
        def have_joined() -> bool:
            self._check_alive()
            if any(map(self._is_starting, self._children)):
                return False
            seen = self._seen_at_root()
            missing[:] = [daemon.name for daemon in daemons if not _has_joined(daemon, seen)]
            return not missing

        missing = [daemon.name for daemon in daemons]
        if not wait_until(have_joined, START_S):
            raise OSError(
                errno.ETIMEDOUT,
                f"{', '.join(missing)} did not join within {START_S} s;"
                " Zeroconf needs multicast on the loopback interface",
            )

    def _await_providers(self, providers: dict[str, dict[str, Any]]) -> None:
        """Until each has the nodes that it keeps. It is an error only if one can get none."""

        def are_steady() -> bool:
            self._check_alive()
            with processes.tree_at(self.directory.socket(ROOT)) as tree:
                lines = tree.read_file("policy/info").decode().splitlines()
            info.update(line.removeprefix("provider.").partition("=")[::2] for line in lines)
            return all(info[f"{name.lower()}.state"] == "steady" for name in providers)

        info: dict[str, str] = {}
        if providers:
            wait_until(are_steady, START_S)
        for name in map(str.lower, providers):
            fault, coming = info[f"{name}.fault"], int(info[f"{name}.coming"])
            if fault and not coming and info[f"{name}.nodes"] == "0":
                raise OSError(errno.EIO, f"{name}: {fault}")
            if fault or coming:
                self.warnings.append(f"going on without some nodes of {name}: {fault or _LATE}")

    def _forget_earlier(self, daemons: Sequence[Daemon]) -> None:
        """Daemons of an earlier `uem up` in this directory would stay listed, as down."""
        root = self.directory.socket(ROOT)
        for name in self._seen_at_root().keys() - {daemon.name for daemon in daemons}:
            if self.directory.config(name).exists():
                with suppress(FileNotFoundError), processes.tree_at(root) as tree:
                    tree.write_file("ctl", f"forget {name}\n".encode())

    def _seen_at_root(self) -> dict[str, dict[str, str]]:
        seen: dict[str, dict[str, str]] = {}
        with suppress(OSError), processes.tree_at(self.directory.socket(ROOT)) as tree:
            for line in tree.read_file("proc/query/kind=node,registry/info").decode().splitlines():
                name, _, entry = line.partition(" ")
                key, _, value = entry.partition("=")
                seen.setdefault(name, {})[key] = value
        return seen

    def _await_mount(self, point: Path, mount: Child) -> None:
        self._await("the mount", lambda: mount.died() or os.path.exists(point / "info"))
        if mount.died():
            self.mount_failure = mount.last_words(1)[0].removeprefix("uem mount: ")

    def _unmount(self, record: Record) -> None:
        processes.end(processes.mounts_of(self.directory))
        mounting.detach(self.directory.default_mount)
        # A live mount elsewhere is another cluster's by now.
        if record.mount and mounting.is_dead(Path(record.mount)):
            mounting.detach(Path(record.mount))

    def _halt_nodes(self, names: list[str]) -> list[str]:
        """The names of those that could not be halted. Only a live node can end its jobs."""
        live = {daemon.name for daemon in processes.daemons_in(self.directory)}
        names = [name for name in names if (self.directory.path / name / "state").exists()]
        for name in set(names) - live:
            self._launch("node", name)
        nodes = [daemon for daemon in processes.daemons_in(self.directory) if daemon.kind == "node"]
        return sorted(set(names) - self._halt(nodes))

    def _halt_registries(self) -> None:
        """Only a live root can give its allocations back."""
        live = {daemon.name for daemon in processes.daemons_in(self.directory)}
        if (held := self._allocations()) and ROOT not in live:
            self._launch("registry", ROOT)
        self._halt(processes.daemons_in(self.directory), HALT_S + GIVE_BACK_S * bool(held))

    def _allocations(self) -> list[str]:
        state = self.directory.path / ROOT / "state"
        if not (state / "allocations.json").exists():
            return []
        from uemfs.registry.providers import ledger

        allocations = (entry.allocation for entry in ledger.read(state).entries)
        return [f"{it.name} ({it.handle or it.label})" for it in allocations]

    def _earlier_providers(self) -> dict[str, dict[str, Any]]:
        try:
            return config.load(self.directory.config(ROOT), "registry").providers
        except OSError:
            return {}

    def _halt(self, daemons: list[Running], patience_s: float = HALT_S) -> set[str]:
        """Stop them one way or another. The result names those that obeyed `halt`."""
        told = {daemon.name for daemon in daemons if self._tell_to_halt(daemon)}
        waited_for = [daemon.process for daemon in daemons if daemon.name in told]
        grace_s = max(map(self._kill_grace_s, daemons), default=0)
        wait_until(lambda: all(map(processes.is_gone, waited_for)), grace_s + patience_s)
        stubborn = [daemon for daemon in daemons if not processes.is_gone(daemon.process)]
        processes.end([daemon.process for daemon in stubborn])
        return told - {daemon.name for daemon in stubborn}

    def _tell_to_halt(self, daemon: Running) -> bool:
        with suppress(psutil.NoSuchProcess):
            daemon.process.resume()
        wait_until(lambda: self._answers(daemon.name) or processes.is_gone(daemon.process), HALT_S)
        try:
            with processes.tree_at(self.directory.socket(daemon.name)) as tree:
                ctl = tree.open("ctl", os.O_WRONLY)
                with suppress(ConnectionError):  # it may be gone before it has answered
                    ctl.write(b"halt\n")
        except OSError:
            return False
        return True

    def _kill_grace_s(self, daemon: Running) -> float:
        try:
            return config.load(self.directory.config(daemon.name), "node").kill_grace_s
        except OSError:
            return 0


def _has_joined(daemon: Daemon, seen: dict[str, dict[str, str]]) -> bool:
    info = seen.get(daemon.name, {})
    return daemon.name == ROOT or (
        info.get("state", "down") != "down" and info.get("parent") == daemon.table["parent"]
    )
