"""Running task lists in tests."""

from typing import NamedTuple

BOTH = "name=a,b/num=2/cpus=2"


class Row(NamedTuple):
    status: int
    seconds: float
    node: str


def begin(cluster, commands, *settings, on="cpus=2", **where):
    job = cluster.start(*settings, on=on, **where)
    cluster.write(f"proc/{job}/tasks", "".join(f"{line}\n" for line in commands))
    return job


def results(cluster, job, name="results"):
    rows = [line.split() for line in cluster.read(f"proc/{job}/{name}").splitlines()]
    found = {int(task): Row(int(status), float(took), node) for task, status, took, node in rows}
    assert len(found) == len(rows), "a task has two results"
    return dict(sorted(found.items()))


def statuses(cluster, job):
    return [row.status for row in results(cluster, job).values()]


def gate(path):
    """A command that ends once that file exists."""
    return f"until [ -e {path} ]; do sleep 0.02; done"
