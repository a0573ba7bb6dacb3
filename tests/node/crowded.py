"""Runs a node out of memory, in a small cgroup of its own, and prints who was killed for it."""

import asyncio
import contextlib
import json
import os
import sys

from harness.waiting import eventually
from tests.node.members import Node
from uemfs.node.running.hierarchy import own_place

MIB = 1 << 20
TAKES = "dd if=/dev/zero of=/dev/null count=1 status=none bs={}M | cat"
# dd keeps its block for as long as nobody reads it.
HOLDS = "exec 3<&0; dd if=/dev/zero count=1 status=none bs=140M | (head -c 1 | wc -c; read a <&3)"


async def crowd(directory):
    def told(outcome):
        return outcome.state, outcome.reason

    async with Node(directory) as node:
        cpus, report = (min(os.sched_getaffinity(0)),), {}
        limited = await node.sh(HOLDS, mem=160 * MIB, stdin=None)
        await limited.lines()
        report["unlimited"] = told((await node.run("sh", "-c", TAKES.format(100), cpus=cpus))[0])
        report["next"] = told((await node.run("true", cpus=cpus))[0])
        report["tasks"] = await (await node.tasks(TAKES.format(100), "true")).results()
        await limited.process.feed(0, b"\n", True)
        report["limited"] = told(await limited.ended())
        outcome, _ = await node.run("sh", "-c", TAKES.format(300), mem=400 * MIB)
        return report | {"overbooked": told(outcome)}


def main(directory):
    place = own_place("memory")
    cgroup = place.directory / f"crowded-{os.getpid()}"
    cgroup.mkdir()
    limit, swap = ("max", "swap.max") if place.unified else ("limit_in_bytes", "swappiness")
    try:
        (cgroup / f"memory.{limit}").write_text(str(220 * MIB))
        if (cgroup / f"memory.{swap}").exists():
            (cgroup / f"memory.{swap}").write_text("0")
        (cgroup / "cgroup.procs").write_text("0")
        print(json.dumps(asyncio.run(crowd(directory))), flush=True)
    finally:
        for pid in (cgroup / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (place.directory / "cgroup.procs").write_text(pid)
        eventually(lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


if __name__ == "__main__":
    main(sys.argv[1])
