"""Moves a real member from the first CPU to the last, and prints what the kernel then says."""

import asyncio
import json
import os
import sys

from tests.node.members import Node
from uemfs.node.activity.pinning import Move, Pinner
from uemfs.node.running.files import MemberFiles

FIRST, LAST = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
THREADED = """
import threading, time
thread = threading.Thread(target=time.sleep, args=(1000,))
thread.start()
print(thread.native_id, flush=True)
"""
SCRIPT = f"echo $$; (setsid sleep 1000 & echo $!); {sys.executable} -Ic '{THREADED}'"


async def main(directory):
    async with Node(directory) as node:
        member = await node.sh(SCRIPT, cpus=(FIRST,))
        threads = await member.pids(3)
        record = MemberFiles(directory, member.key).load()
        cpuset = node.runner.cgroups.take_cpuset(record.cgroups)
        Pinner().move([Move(record.mark, cpuset, (LAST,), None)])
        moved = [sorted(os.sched_getaffinity(it)) for it in threads]
        member.process.signal(9)
        await member.ended()
        _, allowed = await node.run("grep", "Cpus_allowed_list", "/proc/self/status", cpus=(FIRST,))
        report = {"first": FIRST, "last": LAST, "cpuset": bool(cpuset), "moved": moved}
        print(json.dumps(report | {"next": allowed.decode()}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
