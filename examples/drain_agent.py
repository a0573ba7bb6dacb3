"""An agent that is itself a job, and evens out load.

It drains each overloaded node, moves its jobs to calm nodes one at a time, and resumes it once it
is calm itself. Task lists can move, and so can jobs that have a `warn` signal.

An admin starts it, with the load per CPU that is too much:

    uem submit -- python examples/drain_agent.py 2.0
"""

import argparse
import time
from contextlib import suppress

import uemfs

REASON = "overloaded"
SETTLE_S = 60  # Linux averages the load over a minute, so a move shows only then


def load_of(node: dict[str, str]) -> float:
    return float(node["load"]) / int(node["cpus"])


def tend(cluster: uemfs.Cluster, most: float, moved_at: dict[str, float]) -> None:
    """`moved_at` says when a job last went to or from each node."""

    def is_settled(name: str) -> bool:
        return name not in moved_at or time.monotonic() - moved_at[name] > SETTLE_S

    nodes = sorted(cluster.nodes("state!=down"), key=load_of)
    calm = [it["name"] for it in nodes if it["accepting"] == "yes" and load_of(it) < most / 2]
    for node in reversed(nodes):
        name, load = node["name"], load_of(node)
        is_ours = node.get("reason") == REASON  # another's drain is left alone
        with suppress(FileNotFoundError):
            if node["state"] == "up" and load > most:
                cluster.drain(name, REASON)
                print(f"{name}: drained at a load of {load:.2f} per CPU", flush=True)
                is_ours = True
            elif is_ours and load < most / 2:
                cluster.resume(name)
                print(f"{name}: resumed at a load of {load:.2f} per CPU", flush=True)
        target = next(filter(is_settled, calm), None)
        is_due = is_ours and load > most and is_settled(name)
        if is_due and target and move_one(cluster, name, target):
            moved_at[name] = moved_at[target] = time.monotonic()


def move_one(cluster: uemfs.Cluster, source: str, target: str) -> bool:
    for job in cluster.jobs(f"state=running/nodes={source}/num=1"):
        if job["reason"] or "/name=" in f"/{job['terms']}":  # it is on its way, or chose its node
            continue
        with suppress(OSError):  # it cannot move, or not there
            cluster.job(job["id"]).migrate(f"name={target}")
            print(f"{job['id']}: moves from {source} to {target}", flush=True)
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("most", type=float, help="load per CPU above which a node is drained")
    parser.add_argument("--every", type=float, default=5, help="seconds between looks")
    options = parser.parse_args()
    moved_at: dict[str, float] = {}
    with uemfs.connect() as cluster:  # a job's UEM_ADDR leads to its own node
        while True:
            try:
                tend(cluster, options.most, moved_at)
            except PermissionError:
                raise
            except OSError as error:  # a server is away; it may be back next time
                print(error.strerror, flush=True)
            time.sleep(options.every)


if __name__ == "__main__":
    main()
