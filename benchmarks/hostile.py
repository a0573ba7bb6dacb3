"""A million malformed inputs for each parser, and one client's delay beside a hostile one.

python -m benchmarks.hostile [--inputs N]
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import sys
import time
from contextlib import suppress

import uemfs
from benchmarks.report import Report, seconds
from harness.cluster import Cluster
from harness.ninep_fuzz import fuzz_decoder
from harness.parser_fuzz import fuzz_commands, fuzz_terms
from uemfs.ninep import calls, codec

PROBES = 1000


def greeted(path):
    """A raw connection that has attached, with fid 0."""
    wire = socket.socket(socket.AF_UNIX)
    wire.connect(path)
    for tag, (kind, fields) in (0xFFFF, calls.VERSION), (0, calls.attach(0, "")):
        wire.sendall(codec.NATIVE.encode(kind, tag, fields))
        wire.recv(4096)
    return wire


def requests():
    kind, fields = calls.walk(0, 0, "")
    return b"".join(codec.NATIVE.encode(kind, tag, fields) for tag in range(1000))


def stall(path):
    """Ask without end, and take no reply."""
    wire, batch = greeted(path), requests()
    while True:
        wire.sendall(batch)


def flood(path):
    """Ask without end, and throw the replies away."""
    wire, batch = greeted(path), requests()
    while True:
        wire.sendall(batch)
        with suppress(BlockingIOError):
            while wire.recv(1 << 20, socket.MSG_DONTWAIT):
                pass


def flood_ctl(path):
    """Write megabytes of commands."""
    with uemfs.connect(path) as api:
        while True:
            with api.allocate() as job:
                api.write(f"proc/{job.id}/ctl", "tag busy\n" * 19_000 + "\n" * 800_000)


def delay(api):
    """The 99th percentile of reading a node's `info`."""
    times = [seconds(lambda: api.read("nodes/n1/info")) for _ in range(PROBES)]
    return statistics.quantiles(times, n=100)[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=1_000_000)
    inputs = parser.parse_args().inputs
    report = Report("Hostile input")
    with Cluster(nodes=1, mount=False) as cluster, cluster.connect() as api:
        alone = delay(api)
        for hostile in stall, flood, flood_ctl:
            other = multiprocessing.Process(target=hostile, args=(cluster.socket(),))
            other.start()
            try:
                time.sleep(1)
                beside = delay(api)
                assert other.is_alive(), f"{hostile.__name__} did not last"
            finally:
                os.kill(other.pid, 9)
                other.join()
            report.row(f"a read beside {hostile.__name__}, p99", beside, "s", peer=("alone", alone))
    for name, fuzz in ("9P", fuzz_decoder), ("terms", fuzz_terms), ("ctl", fuzz_commands):
        began = time.perf_counter()
        outcomes = fuzz(inputs, seed=4)  # a crash raises
        print(f"{name}: {dict(outcomes)} in {time.perf_counter() - began:.0f} s", flush=True)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
