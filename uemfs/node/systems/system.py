"""Which system runs here, how it is set up now, and what a process is wrapped in to run on it."""

import errno
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from uemfs.model.resources import Amounts
from uemfs.model.systems import retunable_text
from uemfs.node.systems.profiles import FALLBACK, PLACEHOLDER, OsProfile, ValueSource
from uemfs.node.systems.sysroot import Sysroot, cpu_ids, cpu_list

CHANGE_TIMEOUT_S = 600.0  # lwkctl alone may wait five minutes for its lock

_PRESENT = ValueSource(file="/sys/devices/system/cpu/present")


@dataclass(frozen=True)
class Setup:
    """One reading of the system."""

    name: str
    profile: OsProfile
    parameters: dict[str, str] = field(default_factory=dict)
    partition: tuple[int, ...] = ()
    memory: int = 0  # of the partition; 0: not known
    launcher: tuple[str, ...] = ()  # with its programs found
    fault: str = ""  # why no job can run

    @property
    def totals(self) -> Amounts:
        sizes = {"cpus": len(self.partition), "mem": self.memory}
        return {counter: size for counter, size in sizes.items() if size}

    @property
    def info(self) -> dict[str, str]:
        profile = self.profile
        allowed = {name: it.allow for name, it in profile.parameters.items()}
        about = {
            "os": profile.os * (profile.os != FALLBACK),  # on Linux, a tag may say otherwise
            "os_profile": self.name * (self.name != profile.os),
            "os_parameters": ",".join(self.parameters),
            "os_partition": profile.partition,
            "launcher": os.path.basename(_program(profile.launcher)) or "none",
            "retunable": retunable_text(allowed),
        }
        return self.parameters | {key: text for key, text in about.items() if text}

    def wrapper(self, cpus: Sequence[int], total: int, mem: int, procs: int) -> tuple[str, ...]:
        """For one of `procs` processes, which has those of the node's `total` CPUs."""
        facts = {
            "cpus": cpu_list(cpus),
            "count": str(len(cpus)),
            "share": f"{len(cpus)}/{total}",
            "mem": f"{max(mem >> 20, 1)}M" if mem else "0",
            "procs": str(procs),
        }
        return _filled(self.launcher, facts)


class System:
    def __init__(
        self,
        profiles: Mapping[str, OsProfile],
        chosen: str | None,
        sysroot: Sysroot,
        linux_cpus: tuple[int, ...],
    ) -> None:
        self.sysroot = sysroot
        self._profiles, self._chosen, self._linux_cpus = profiles, chosen, linux_cpus
        self.setup = self.examine()

    @property
    def cpus(self) -> tuple[int, ...]:
        """Those that jobs run on, in the order in which they are handed out."""
        return self.setup.partition or self._linux_cpus

    def real_cpus(self, positions: Iterable[int]) -> list[int]:
        """A node that declares more CPUs than it has uses them again."""
        cpus = self.cpus
        return [cpus[it % len(cpus)] for it in positions]

    def examine(self) -> Setup:
        """Blocks."""
        name = self._chosen or FALLBACK
        try:
            for name, profile in () if self._chosen else self._profiles.items():
                if profile.detect and self.sysroot.text(profile.detect):
                    return self._read(name)
            return self._read(name := self._chosen or FALLBACK)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            return Setup(name, self._profiles[name], fault=f"the OS profile {name}: {cause}")

    def change(self, name: str, value: str) -> None:
        """Run the parameter's command. Blocks, and raises OSError."""
        command = self.setup.profile.parameters[name].set
        facts = dict.fromkeys(self.setup.profile.parameters, "") | self.setup.parameters
        if "last_cpus" in PLACEHOLDER.findall(" ".join(command)):
            present = cpu_ids(self.sysroot.text(_PRESENT) or "")
            if not value.isdecimal() or int(value) >= len(present):
                raise OSError(errno.EINVAL, f"of {len(present)} CPUs, Linux must keep one")
            facts["last_cpus"] = cpu_list(present[-int(value) :])
        self.sysroot.run(_filled(command, facts | {"value": value}), CHANGE_TIMEOUT_S)

    def _read(self, name: str) -> Setup:
        profile, sysroot = self._profiles[name], self.sysroot
        values = {key: sysroot.value(source) for key, source in profile.parameters.items()}
        partition: tuple[int, ...] = ()
        if profile.partition:
            partition = cpu_ids(sysroot.text(profile.parameters[profile.partition]) or "")
            if not partition:
                raise OSError(errno.ENODEV, f"{profile.partition} lists no CPU")
        memory = (sysroot.value(profile.memory) if profile.memory else None) or "0"
        if not memory.isdecimal():
            raise OSError(errno.EINVAL, f"its memory, {memory[:40]!r}, is not a number of bytes")
        parameters = {key: value for key, value in values.items() if value}
        return Setup(name, profile, parameters, partition, int(memory), _found(profile.launcher))


def _program(launcher: Sequence[str]) -> str:
    """The first word, or what that runs if it is an `env` that only sets variables."""
    first, *rest = launcher or [""]
    after = next((word for word in rest if "=" not in word), "-")
    return after if os.path.basename(first) == "env" and after[:1] != "-" else first


def _found(launcher: tuple[str, ...]) -> tuple[str, ...]:
    """A job's own PATH must not decide which launcher it gets."""
    words = list(launcher)
    for program in {launcher[0], _program(launcher)} if launcher else ():
        path = shutil.which(program)
        if not path:
            raise OSError(errno.ENOENT, f"its launcher {program} is not in the daemon's PATH")
        words[launcher.index(program)] = os.path.abspath(path)
    return tuple(words)


def _filled(words: Sequence[str], facts: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(PLACEHOLDER.sub(lambda match: facts[match[1]], word) for word in words)
