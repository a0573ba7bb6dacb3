import json

import pytest

from uemfs.cli import main

ZERO = 1_700_000_000


def event(at, name, state, **more):
    return {"time": ZERO + at, "event": name, "state": state, **more}


def job(number, submitted, started, ended, nodes, cpus, **more):
    times = {"submitted": submitted, "started": started, "ended": ended}
    times = {key: None if it is None else ZERO + it for key, it in times.items()}
    line = {"kind": "job", "format": 1, "id": f"r.{number}", "num": len(nodes) or 1, "cpus": cpus}
    events = [event(submitted, "submitted", "new")]
    if started is not None:
        events += [
            event(started, "placed", "new", nodes=nodes),
            event(started, "started", "running"),
        ]
    return line | times | {"nodes": nodes, "events": events, "tickets": [f"t{number}"]} | more


def seen(ticket, node, origin, **more):
    about = {"job": f"r.{ticket[1]}", "ticket": ticket, "node": node, "origin": ZERO + origin}
    return {"kind": "activity", "format": 1, **about, **more}


# r.1 lends a CPU to r.2. r.3 fails on both nodes, runs again on b, and is stopped for a while.
# r.4 is killed in the queue. The clock of b is an hour ahead.
STORY = [
    {"kind": "node", "format": 1, "node": "a", "time": ZERO - 50, "cpus": 2},
    {"kind": "node", "format": 1, "node": "b", "time": ZERO - 50, "cpus": 2},
    seen(
        "t1",
        "a",
        0,
        pinnings=[[0, 0, [0, 1]], [10, 0, [0]], [30, 0, [0, 1]]],
        use=[[0, 40, 40, 1000, 2]],
        threads=[[0, 7, 7, "main", [[0, 40, 38, 0, 0]]], [0, 7, 8, "io", [[0, 40, 0, 0, 1]]]],
        freed=40,
    ),
    job(1, 0, 0, 40, ["a"], 2, user="ann", name="solve", cpu_seconds=40, time=60, mem=4096),
    seen("t2", "a", 10, pinnings=[[0, 0, [1]]], use=[[0, 20, 5, 0, 0]], freed=20),
    job(2, 5, 10, 30, ["a"], 1, user="bob", name="post", cpu_seconds=5, state="failed"),
    seen("t3", "a", 40, pinnings=[[0, 0, [0]]], freed=10),
    seen("t3", "b", 3640, pinnings=[[0, 1, [0]]], freed=4),
    seen("t3b", "b", 3660, pinnings=[[0, 0, [1]]]),
    seen("t3b", "b", 3680, adopted=True, freed=20),
    job(3, 20, 60, 100, ["b"], 1, user="ann", name="again", tickets=["t3", "t3b"])
    | {
        "events": [
            event(20, "submitted", "new"),
            event(40, "placed", "new", nodes=["a", "b"]),
            event(40, "started", "running"),
            event(50, "retried", "queued"),
            event(60, "placed", "new", nodes=["b"]),
            event(60, "started", "running"),
            event(70, "stopped", "stopped"),
            event(75, "continued", "running"),
            event(100, "ended", "done"),
        ]
    },
    job(4, 25, None, 35, [], 8, user="bob", name="huge", state="killed"),
    {"kind": "of a later release", "format": 1},
]


@pytest.fixture
def uem(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, where `story.jsonl` is, and returns all that it says."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.jsonl").write_text("".join(json.dumps(it) + "\n" for it in STORY))

    def uem(line, status=0):
        monkeypatch.setattr("sys.argv", ["uem", *line.split()])
        assert main() == status, capfd.readouterr()
        return "".join(capfd.readouterr())

    return uem
