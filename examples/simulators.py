"""Three simulated machines, each a job, with a cable between each two of them.

A cable is two splices between extra descriptors, so frames go straight from node to node.
The machines run in lockstep: in each tick every one sends a frame on each port and takes one
from each. The first machine watches its ports, and at the first damaged frame it starts a
tracer job, to which it copies all frames from then on. It needs four free CPUs.

    python examples/simulators.py [--ticks N] [--damage TICK]
"""

import argparse
import os
import sys
import zlib
from contextlib import ExitStack
from itertools import permutations

import uemfs

MACHINES = range(3)
SOURCE = os.path.abspath(__file__)


def port(peer: int) -> tuple[int, int]:
    """The descriptors on which a machine receives from that peer, and sends to it."""
    return 3 + 2 * peer, 4 + 2 * peer


def start(job: uemfs.Job, *options: str) -> None:
    """Run this file on the job's node, which need not have it, nor our directory or Python."""
    job.ctl("dir", "/")
    job.ctl("stage", SOURCE)
    job.exec("%{python}", SOURCE, *options)


def wire_up(ticks: int, damage: int) -> int:
    with uemfs.connect() as cluster:
        jobs = [cluster.allocate("policy=spread", wait=False) for _ in MACHINES]
        for sender, receiver in permutations(MACHINES, 2):
            ends = port(receiver)[1], port(sender)[0]
            jobs[receiver].ctl("splice", jobs[sender].id, *map(str, ends))
        for number, job in enumerate(jobs):
            job.ctl("stdin", os.devnull)
            start(job, f"--machine={number}", f"--ticks={ticks}", f"--damage={damage}")
        for job in jobs:
            sys.stdout.buffer.write(job.stdout())
            sys.stderr.buffer.write(job.stderr())
        return max(job.wait() for job in jobs)


def simulate(me: int, ticks: int, damage: int) -> None:
    """Each machine's state is a digest of all that it has received."""
    peers = [it for it in MACHINES if it != me]
    state, tracer = me, None
    with ExitStack() as stack:
        cables = {peer: stack.enter_context(open(port(peer)[0], "rb")) for peer in peers}
        for tick in range(ticks):
            payload = b"%d %d %d" % (tick, me, state)
            checksum = zlib.crc32(payload) ^ (me == 2 and tick == damage)
            for peer in peers:
                os.write(port(peer)[1], b"%s %d\n" % (payload, checksum))
            for peer, cable in cables.items():
                if not (frame := cable.readline()):
                    sys.exit(f"machine {me}: machine {peer} has gone")
                state = zlib.crc32(frame, state)
                if me == 0 and not tracer and not is_whole(frame):
                    # In a job, `connect` reaches the job's own node.
                    tracer = stack.enter_context(uemfs.connect()).allocate(wait=False)
                    start(tracer, "--tracer")
                if tracer:
                    tracer.feed(frame, end=False)
        print(f"machine {me} on {os.environ['UEM_NODE']} ends in state {state:08x}")
        if tracer:
            tracer.ctl("eof")
            print(tracer.stdout().decode(), end="")


def trace() -> None:
    frames = sys.stdin.buffer.readlines()
    print(f"tracer {os.environ['UEM_JOB']} saw {len(frames)} frames")
    for frame in frames:
        if not is_whole(frame):
            tick, sender, *_ = frame.decode().split()
            print(f"the frame of machine {sender} in tick {tick} is damaged")


def is_whole(frame: bytes) -> bool:
    payload, _, checksum = frame.rpartition(b" ")
    return zlib.crc32(payload) == int(checksum)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ticks", type=int, default=100)
    parser.add_argument("--damage", type=int, default=90, help="when machine 2 sends a bad frame")
    parser.add_argument("--machine", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--tracer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tracer:
        trace()
    elif options.machine is not None:
        simulate(options.machine, options.ticks, options.damage)
    else:
        try:
            sys.exit(wire_up(options.ticks, options.damage))
        except OSError as error:
            sys.exit(error.strerror)
