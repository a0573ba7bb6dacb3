"""A splice between two nodes, beside socat carrying the same bytes over TLS between them."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.report import Report, medians, seconds
from harness.hosted_cluster import HostedCluster
from uemfs.daemon.local.processes import wait_until

PORT = 4433
SINK = "wc -c"


def through_splice(cluster: HostedCluster, source: str, size: int) -> float:
    with (
        cluster.connect() as api,
        api.allocate("name=n1") as sender,
        api.allocate("name=n2") as receiver,
    ):
        receiver.ctl("splice", sender.id, "1", "0")
        receiver.ctl("sh", SINK)

        def send() -> None:
            sender.ctl("sh", source)
            _expect(receiver.stdout(), size)

        return seconds(send)


def through_socat(cluster: HostedCluster, source: str, size: int, block: int) -> float:
    """With the nodes' own certificates, and so their protocol and cipher."""
    sender, receiver = cluster.hosts["n1"], cluster.hosts["n2"]
    socat = f"socat -u -b {block}"
    listen, dial = (f"cert={cluster.dir}/certs/node-{it}.pem,verify=0" for it in ("n2", "n1"))
    server = receiver.popen(
        ["sh", "-c", f"{socat} OPENSSL-LISTEN:{PORT},reuseaddr,{listen} - | {SINK}"],
        stdout=subprocess.PIPE,
    )
    sockets = Path(f"/proc/{receiver.pid}/net/tcp")
    if not wait_until(lambda: f":{PORT:04X} 00000000:0000 0A" in sockets.read_text(), 10):
        raise RuntimeError("socat does not listen")

    def send() -> None:
        line = f"{source} | {socat} - OPENSSL:{receiver.ip}:{PORT},{dial}"
        sender.run(["sh", "-c", line], check=True)
        _expect(server.communicate()[0], size)

    return seconds(send)


def _expect(counted: bytes, size: int) -> None:
    if int(counted) != size:
        raise RuntimeError(f"{int(counted)} bytes arrived, not {size}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    size = options.megabytes * 10**6
    source = f"dd if=/dev/zero bs=125000 count={size // 125000} status=none"
    report = Report(f"{options.megabytes:,} MB from one network namespace to another")
    with HostedCluster(2, 1, 0, {}) as cluster:
        trials = {
            "splice": lambda: through_splice(cluster, source, size),
            "socat": lambda: through_socat(cluster, source, size, 8192),
            "socat -b 128K": lambda: through_socat(cluster, source, size, 128 << 10),
        }
        rates = {it: size / 1e6 / s for it, s in medians(trials, options.rounds).items()}
    ours = rates.pop("splice")
    for peer in rates.items():
        report.row("splice", ours, "MB/s", peer=peer, at_least=0.7)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
