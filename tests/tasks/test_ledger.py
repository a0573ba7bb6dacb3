"""The home's books, with workers that are simulated here."""

import errno
import json
import random
import sqlite3

import pytest

from uemfs.jobs.tasks.assignment import shares
from uemfs.jobs.tasks.ledger import CUT_SHORT, TaskLedger
from uemfs.jobs.tasks.reports import whole_reports
from uemfs.jobs.tasks.state import WorkerState
from uemfs.jobs.tasks.store import TaskStore
from uemfs.model.resources import Ticket
from uemfs.model.tasklist import MAX_COMMAND_BYTES
from uemfs.peer.messages.node import Member


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tasks.db"


@pytest.fixture
def ledger(path):
    ledger = TaskLedger(TaskStore(path))
    yield ledger
    ledger.close()


def tell(ledger, worker, *reports, retries=0, preempted=False):
    data = "".join(f"{json.dumps(report)}\n" for report in reports).encode()
    ledger.record_reports(worker, *whole_reports(data), retries, preempted)


def ran(task, status=0, stdout=0, interrupted=False):
    return ["ran", task, status, 1e9, 0.5, stdout, 0, interrupted]


def register(ledger, node, slots):
    worker = ledger.register(Member(node, Ticket("root.1", "x", 1), 0))
    tell(ledger, worker, ["ready", slots])
    return worker


def text(ledger, name):
    while name == "failed" and not ledger.list_failures():
        pass
    return ledger.store.text(name, 0, 1 << 30)


@pytest.mark.parametrize("step", [1, 2, 7, 1000])
def test_a_list_reads_the_same_wherever_it_is_cut(ledger, step):
    written = b"\xef\xbb\xbfone\r\n\r\n  # note\n \t\n two 'x' \n\xff\n"
    for start in range(0, len(written), step):
        ledger.append(written[start : start + step])
    ledger.end_list()
    assert [ledger.command(task) for task in (2, 0, 1)] == [b"\xff", b"one", b" two 'x' "]
    assert (ledger.progress.total, ledger.progress.fault) == (3, "")
    assert text(ledger, "tasks") == written
    assert ledger.store.text("tasks", 5, 9) == written[5:14]


def test_a_last_line_without_a_newline_is_no_task(ledger):
    ledger.append(b"true\nrm -r /tmp/x")
    ledger.end_list()
    assert (ledger.progress.total, ledger.progress.fault) == (1, CUT_SHORT)


@pytest.mark.parametrize(
    ("bad", "number"),
    [("true\n".encode("utf-16"), errno.EINVAL), (b"x" * (MAX_COMMAND_BYTES + 1), errno.E2BIG)],
    ids=["utf-16", "long"],
)
def test_a_refusal_names_the_line_and_changes_nothing(ledger, bad, number):
    ledger.append(b"true\n\n")
    with pytest.raises(OSError, match="line 4 of the task list") as refusal:
        ledger.append(b"true\n" + bad)
    assert refusal.value.errno == number
    assert ledger.progress.total == 1


def test_a_task_in_reserve_moves_to_a_slot_that_falls_idle(ledger):
    ledger.append(b"true\n" * 6)
    slow, quick = register(ledger, "a", 1), register(ledger, "b", 1)
    ledger.assign()
    assert list(ledger.workers[slow].assigned) == [0, 1]
    while tasks := list(ledger.workers[quick].assigned):
        tell(ledger, quick, *map(ran, tasks))
        ledger.assign()
    assert ledger.workers[slow].unfed.endswith(b"recall 1\n")
    tell(ledger, slow, ["returned", 1], ["recalled"])
    ledger.assign()
    assert list(ledger.workers[quick].assigned) == [1]


def test_preemption_uses_up_no_retry_and_hides_the_interrupted_output(ledger):
    ledger.append(b"a\nb\nc\n")
    first = register(ledger, "a", 3)
    ledger.assign()
    tell(ledger, first, ran(0, 143, stdout=5, interrupted=True), ran(1, stdout=2), preempted=True)
    ledger.retire(first, lost=False, retries=0)
    second = register(ledger, "b", 3)
    ledger.assign()
    assert ledger.workers[second].assigned == {0: 0, 2: 0}
    assert text(ledger, "results") == b"1 0 0.500 a\n"
    assert [(it.start, it.end, it.position) for it in ledger.pieces("stdout", 0)] == [(5, 7, 0)]


@pytest.mark.parametrize("seed", range(5))
def test_every_task_has_one_result_through_failures_losses_and_restarts(path, seed):
    chance, total, retries = random.Random(seed), 3000, seed % 2
    ledger = TaskLedger(TaskStore(path))
    ledger.append(b"".join(b"job %d %s\n" % (task, b"x" * 30) for task in range(total)))
    ledger.end_list()
    queues = {register(ledger, f"n{number}", 4): [] for number in range(3)}
    starts = [0] * total
    while not ledger.progress.is_settled:
        ledger.assign()
        number = chance.choice(list(queues))
        worker, queue, reports = ledger.workers[number], queues[number], []
        for line in worker.unfed.splitlines():
            head, *words = line.split()
            if head == b"recall":
                reports += [["returned", queue.pop()] for _ in queue[: int(words[0])]]
                reports.append(["recalled"])
            else:
                assert words[1] == head
                queue.append(int(head))
        ledger.note_fed(number, worker.fed + len(worker.unfed))
        for _ in queue[: chance.randrange(9)]:
            starts[task := queue.pop(0)] += 1
            reports.append(ran(task, status=int(task % 100 == 0)))
        tell(ledger, number, *reports, retries=retries)
        if chance.random() < 0.01:
            ledger.retire(number, lost=True, retries=retries)
            del queues[number]
            queues[register(ledger, f"n{len(ledger.workers)}", 4)] = []
        if chance.random() < 0.01:
            ledger.close()
            ledger = TaskLedger(TaskStore(path))
    rows = [line.split() for line in text(ledger, "results").splitlines()]
    statuses = {int(row[0]): int(row[1]) for row in rows}
    assert len(rows) == len(statuses) == total
    for task, status in statuses.items():
        assert status in (255, int(task % 100 == 0))
        assert (status != 255) <= starts[task] <= (1 + retries if status else 1)
    failed = [int(line.split()[1]) for line in text(ledger, "failed").splitlines()]
    assert failed == sorted(task for task, status in statuses.items() if status)
    ledger.close()


def test_a_list_from_a_later_release_is_refused(path):
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(OSError, match="newer uemfs"):
        TaskLedger(TaskStore(path))


def test_every_slot_has_its_next_slow_task_at_hand():
    member = Member("a", Ticket("root.1", "x", 0), 0)
    worker = WorkerState(0, member, slots=64, assigned=dict.fromkeys(range(64 + 50), 0), pace_s=5)
    assert shares([worker], unassigned=1000) == [14]


def test_a_reserve_is_recalled_at_once_if_the_last_tasks_leave_a_slot_idle(ledger):
    ledger.append(b"true\n" * 3)
    busy = register(ledger, "a", slots=1)
    ledger.assign()
    register(ledger, "b", slots=2)
    ledger.assign()
    assert ledger.workers[busy].unfed == b"0 true\n1 true\nrecall 1\n"
