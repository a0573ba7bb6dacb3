"""What the caller sends to stage a file on many nodes, the first time and again. It needs root.

Each daemon has a network namespace, and cannot see the caller's files. The caller has a namespace
too, and reaches the root registry over TLS. Bytes are counted on the interfaces.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import time

from benchmarks.report import Report
from harness.cluster import UEM
from harness.unshared_cluster import UnsharedCluster, bytes_sent

MB = 10**6


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.staging", description=__doc__)
    parser.add_argument("--nodes", type=int, default=16)
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    nodes, size = options.nodes, options.megabytes
    report = Report(f"Staging {size} MB on {nodes} nodes")
    data = os.urandom(size * MB)
    expected = [hashlib.sha256(data).hexdigest(), "data"] * nodes

    def stage() -> tuple[float, dict[str, float]]:
        """How long it took, and the megabytes that each host sent."""
        hosts = cluster.hosts | {"caller": cluster.caller}
        before, began = {name: bytes_sent(it) for name, it in hosts.items()}, time.perf_counter()
        check = ["openssl", "dgst", "-sha256", "-r", "data"]
        printed = cluster.caller.run(
            [UEM, "run", "--on", f"num={nodes}", "--with", "data", "--", *check],
            cwd=cluster.private,
            env=cluster.caller_environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout
        elapsed_s = time.perf_counter() - began
        if printed.replace("*", "").split() != expected:
            raise RuntimeError(f"not every node has the file: {printed!r}")
        return elapsed_s, {name: (bytes_sent(it) - before[name]) / MB for name, it in hosts.items()}

    with UnsharedCluster(nodes) as cluster:
        (cluster.private / "data").write_bytes(data)
        (first_s, first), (second_s, second) = stage(), stage()
    report.row("first run: the caller sends", first.pop("caller"), "MB", at_most=1.1 * size)
    report.row("first run: the busiest daemon sends", max(first.values()), "MB")
    report.row("first run, with a checksum on each node", first_s, "s")
    # The command itself and its TLS handshake take some kilobytes; one block would take 524.
    report.row("second run: the caller sends", second.pop("caller"), "MB", at_most=0.1)
    report.row("second run: all daemons send", sum(second.values()), "MB")
    report.row("second run, with a checksum on each node", second_s, "s")
    return report.status


if __name__ == "__main__":
    sys.exit(main())
