"""Reading the exports back, by their formats' own rules."""

import csv
import json
import re
from collections import Counter, defaultdict
from itertools import accumulate, pairwise


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


class Paraver:
    """`spans` has (begin, end, state's name, CPU's label) by the label of each row."""

    def __init__(self, stem):
        header, *records = stem.with_suffix(".prv").read_text().splitlines()
        parts = r"#Paraver \(\d\d/\d\d/\d{4} at \d\d:\d\d\):(\d+)_ns:(\d+)\((.*?)\):1:(\d+)\((.*)\)"
        end, nodes, cpus, count, tasks = re.fullmatch(parts, header).groups()
        cpus = list(map(int, cpus.split(",")))
        tasks = [tuple(map(int, task.split(":"))) for task in tasks.split(",")]
        firsts = [0, *accumulate(threads for threads, _ in tasks)]
        node_of = [None, *(node for node, size in enumerate(cpus, 1) for _ in range(size))]
        self.labels = _levels(stem.with_suffix(".row").read_text())
        sizes = {"CPU": sum(cpus), "NODE": int(nodes), "TASK": int(count), "THREAD": firsts[-1]}
        assert {level: len(it) for level, it in self.labels.items()} == sizes | {"APPL": 1}
        assert (len(cpus), len(tasks)) == (int(nodes), int(count)) and max(sizes.values()) < 2**16
        meanings = stem.with_suffix(".pcf").read_text()
        states = dict(
            it.split(" ", 1) for it in meanings.split("STATES\n")[1].split("\n\n")[0].split("\n")
        )
        self.spans, latest = defaultdict(list), 0
        for record in records:
            kind, cpu, application, task, thread, time, *rest = map(int, record.split(":"))
            assert application == 1 and task >= 1 and 1 <= thread <= tasks[task - 1][0]
            assert node_of[cpu] in (None, tasks[task - 1][1]) and latest <= time <= int(end)
            latest = time
            if kind == 1:
                assert time <= rest[0] <= int(end)
                where = self.labels["CPU"][cpu - 1] if cpu else None
                span = time / 1e9, rest[0] / 1e9, states[str(rest[1])], where
                self.spans[self.labels["THREAD"][firsts[task - 1] + thread - 1]].append(span)
            else:
                assert all(f"EVENT_TYPE\n0 {it} " in meanings for it in rest[::2])
        assert all(a[1] <= b[0] for spans in self.spans.values() for a, b in pairwise(spans))

    def seconds(self):
        totals = Counter()
        for begin, end, state, _ in (it for spans in self.spans.values() for it in spans):
            totals[state] += end - begin
        return totals


def perfetto(path):
    """(begin, end, name) by the name of each thread."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    slices = defaultdict(list)
    for it in (it for it in events if it["ph"] == "X"):
        slices[names[it["tid"]]].append((it["ts"] / 1e6, (it["ts"] + it["dur"]) / 1e6, it["name"]))
    assert all(a[1] <= b[0] for spans in slices.values() for a, b in pairwise(spans))
    return dict(slices)


def _levels(text):
    blocks = [block.split("\n") for block in text.removesuffix("\n\n").split("\n\n")]
    assert all(int(head.split()[-1]) == len(labels) for head, *labels in blocks)
    return {head.split()[1]: labels for head, *labels in blocks}
