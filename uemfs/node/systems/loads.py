"""How busy the CPUs of each kernel are."""

from collections.abc import Container
from contextlib import suppress

from uemfs.node.grants.resources import NodeResources
from uemfs.node.systems.system import System

STEP_CPUS = 0.25  # a smaller change is not worth telling every registry above

_IDLE_FIELDS = slice(3, 5)  # idle and iowait
_TIME_FIELDS = slice(1, 9)  # the guests' time, which follows, is also counted as the user's


class Loads:
    def __init__(self, system: System, resources: NodeResources) -> None:
        self._system, self._resources = system, resources
        self._ticks: dict[int, tuple[int, int]] = {}  # busy and all, by CPU
        self._shown: float | None = None

    def measure(self) -> dict[str, str | None]:
        """Since the last call, or else since the boot."""
        setup = self._system.setup
        linux = self._busy_cpus(() if setup.profile.own_numbering else set(setup.partition))
        if linux is not None and (self._shown is None or abs(linux - self._shown) >= STEP_CPUS):
            self._shown = linux
        return {
            "load_linux": None if self._shown is None else f"{self._shown:.2f}",
            "load_lwk": self._taken_cpus() if setup.partition else None,
        }

    def _busy_cpus(self, foreign: Container[int]) -> float | None:
        before, self._ticks = self._ticks, {}
        with suppress(OSError, ValueError), self._system.sysroot.path("/proc/stat").open() as file:
            for words in map(str.split, file):
                if not words or not words[0].startswith("cpu"):
                    break
                if words[0] != "cpu" and (cpu := int(words[0][3:])) not in foreign:
                    ticks = list(map(int, words[_TIME_FIELDS]))
                    self._ticks[cpu] = sum(ticks) - sum(ticks[_IDLE_FIELDS]), sum(ticks)
        shares = []
        for cpu, (busy, every) in self._ticks.items():
            was_busy, was_every = before.get(cpu, (0, 0))
            if every > was_every:
                shares.append(min(max((busy - was_busy) / (every - was_every), 0), 1))
        return sum(shares) if shares else None

    def _taken_cpus(self) -> str:
        """A lightweight kernel does not share a CPU out, so one that is taken counts as busy."""
        setup = self._system.setup
        with suppress(OSError):
            if setup.profile.busy and (count := self._system.sysroot.value(setup.profile.busy)):
                return count
        return str(len(setup.partition) - len(self._resources.idle_cpus()))
