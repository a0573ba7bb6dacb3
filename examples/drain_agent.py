"""An agent that is itself a job: it drains overloaded nodes, and resumes them once they are calm.

An admin starts it, with the load per CPU that is too much:

    uem submit -- python examples/drain_agent.py 2.0
"""

import argparse
import time
from contextlib import suppress

import uemfs

REASON = "overloaded"


def tend(cluster: uemfs.Cluster, most: float) -> None:
    for node in cluster.nodes("state!=down"):
        load = float(node["load"]) / int(node["cpus"])
        if node["state"] == "up" and load > most:
            command = f"drain {REASON}"
        elif node.get("reason") == REASON and load < most / 2:  # never another's drain
            command = "resume"
        else:
            continue
        with suppress(FileNotFoundError):
            cluster.write(f"nodes/{node['name']}/ctl", f"{command}\n")
            print(f"{node['name']}: {command} at a load of {load:.2f} per CPU", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("most", type=float, help="load per CPU above which a node is drained")
    parser.add_argument("--every", type=float, default=5, help="seconds between looks")
    options = parser.parse_args()
    with uemfs.connect() as cluster:  # a job's UEM_ADDR leads to its own node
        while True:
            try:
                tend(cluster, options.most)
            except PermissionError:
                raise
            except OSError as error:  # a server is away; it may be back next time
                print(error.strerror, flush=True)
            time.sleep(options.every)


if __name__ == "__main__":
    main()
