"""Measuring OS noise now and then, on a CPU that no job has."""

import asyncio
import logging
import os
import random
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from uemfs.node.grants.resources import NodeResources
from uemfs.node.systems.system import System
from uemfs.peer.concurrency import Changes
from uemfs.peer.own_record import OwnRecord

FIRST_PROBE_S = 60.0  # at the latest; also the pause while every CPU is taken
TIMEOUT_S = 20.0
PROBE_BYTES = 128 << 20  # of a partition's memory
NEWEST_WEIGHT = 0.5

_PROBE = sys.executable, "-I", "-S", str(Path(__file__).with_name("quanta.py"))

log = logging.getLogger(__name__)


class Noise:
    def __init__(self, own_record: OwnRecord, system: System, resources: NodeResources) -> None:
        self._own_record, self._system, self._resources = own_record, system, resources
        self._process: subprocess.Popen[bytes] | None = None
        self._mean: float | None = None
        self._changes = Changes()

    async def watch(self, interval_s: float) -> None:
        pause_s = soon_s = min(interval_s, FIRST_PROBE_S)
        while interval_s:
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))  # out of step with other nodes
            cpu = self._idle_cpu()
            pause_s = soon_s if cpu is None else interval_s
            try:
                if cpu is not None and (share := await self._probe(cpu)) is not None:
                    self._show(share)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                log.warning("the noise probe failed: %s", error)

    async def give_way(self) -> None:
        """Returns once no probe runs."""
        if self._process:
            self._kill()
            await self._changes.until(lambda: not self._process)

    def forget(self) -> None:
        self._mean = None
        self._own_record.show({"noise": None})

    def _idle_cpu(self) -> int | None:
        record, idle = self._own_record.record, self._resources.idle_cpus()
        taken = set(self._system.real_cpus(set(range(record.total("cpus"))).difference(idle)))
        free = (it for it in self._system.real_cpus(idle) if it not in taken)
        lacks_memory = self._system.setup.partition and record.free("mem") < PROBE_BYTES
        return None if record.state != "up" or lacks_memory else next(free, None)

    async def _probe(self, cpu: int) -> float | None:
        """Through the launcher, so that it meets what a job would. None if it had to give way."""
        setup = self._system.setup
        wrapper = setup.wrapper([cpu], len(self._system.cpus), PROBE_BYTES, 1)
        self._process = process = subprocess.Popen(
            [*wrapper, *_PROBE, *(() if setup.partition else [str(cpu)])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"UEM_NODE": self._own_record.name},
            start_new_session=True,
        )
        try:
            output, _ = await asyncio.to_thread(process.communicate, timeout=TIMEOUT_S)
        finally:
            self._kill()
            self._process = None
            self._changes.notify()
        if process.returncode == -signal.SIGKILL:
            return None
        if process.returncode or not output.strip():
            raise ValueError(
                f"status {process.returncode}: {output.decode(errors='replace')[-300:]}"
            )
        return float(output.split()[-1])

    def _kill(self) -> None:
        if self._process and self._process.returncode is None:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _show(self, share: float) -> None:
        earlier = share if self._mean is None else self._mean
        self._mean = earlier + NEWEST_WEIGHT * (share - earlier)
        self._own_record.show({"noise": f"{self._mean:.3f}"})
