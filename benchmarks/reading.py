"""`cat` of a job's stdout through the mount, beside `diodcat` of the same bytes from diod.

Both read a file in the page cache, over a Unix socket, and write to /dev/null. Through the
registry, the bytes also cross TLS from the node.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.report import Report, medians, seconds
from harness.cluster import UEM, Cluster
from uemfs.daemon.local import mounting, processes

MB = 10**6
DIODCAT_MESSAGE_BYTES = 65536, 1 << 20  # its default, and the most that diod takes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reading", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    size = options.megabytes
    report = Report(f"Reading {size} MB of output")

    def rate(*argv: object) -> float:
        command = list(map(str, argv))
        return size / seconds(
            lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        )

    with Cluster("name=a") as cluster, cluster.connect() as api:
        data, socket, near = cluster.dir / ".data", cluster.dir / ".diod", cluster.dir / ".near"
        with data.open("wb") as file:
            file.writelines(os.urandom(MB) for _ in range(size))
        job = api.submit(["cat", data])
        job.wait()
        diod, diodcat = map(_program, ("diod", "diodcat"))
        near.mkdir()
        with (
            _running(
                diod,
                "-f",
                "-n",
                "-L",
                os.devnull,
                "-c",
                os.devnull,
                "-l",
                socket,
                "-e",
                cluster.dir,
            ),
            _running(UEM, "mount", near, "--addr", cluster.socket("a")),
        ):
            if not processes.wait_until(lambda: socket.exists() and mounting.is_mounted(near), 30):
                raise RuntimeError("diod or the mount did not start")
            paths = {
                "mount of the registry": cluster.root / f"proc/{job.id}/stdout",
                "mount of the job's node": near / f"proc/{job.id}/stdout",
            }
            for path in paths.values():
                subprocess.run(["cmp", path, data], check=True)
            peer = diodcat, "-s", socket, "-a", cluster.dir
            trials = {name: lambda path=path: rate("cat", path) for name, path in paths.items()}
            for most in DIODCAT_MESSAGE_BYTES:
                trials[str(most)] = lambda most=most: rate(*peer, "-m", most, data.name)
            rates = medians(trials, options.rounds)
    best = max(rates[str(most)] for most in DIODCAT_MESSAGE_BYTES)
    for name in paths:
        report.row(name, rates[name], "MB/s", peer=("diodcat", best), at_least=0.3)
    for most in DIODCAT_MESSAGE_BYTES:
        report.row(f"diodcat, with messages of {most >> 10} KiB", rates[str(most)], "MB/s")
    return report.status


def _program(name: str) -> str:
    if path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return path
    raise SystemExit(f"{name} is missing; install the package diod")


@contextmanager
def _running(*argv: str | Path) -> Iterator[None]:
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


if __name__ == "__main__":
    sys.exit(main())
