"""Floods of wake-ups and calls, counted by turns of the loop. Links here are joined in memory."""

import asyncio
import errno
import subprocess
import sys
from collections import Counter

import msgspec
import pytest

from uemfs.peer import link, pacing
from uemfs.peer.channel import Answers, Channel, Envelope
from uemfs.peer.concurrency import Changes, TaskSet, patiently
from uemfs.peer.identity import Identity
from uemfs.peer.pacing import CALLS_PER_TURN, in_slices
from uemfs.peer.requests import NOBODY
from uemfs.peer.sharing import SharedWaits

MANY = 1000


class Turns:
    """How often something happens in each turn."""

    def __init__(self):
        self.counts, self._turn = Counter(), 0
        self._next()

    def note(self):
        self.counts[self._turn] += 1

    def check(self, total=MANY):
        assert self.counts.total() == total
        assert max(self.counts.values()) <= 2 * CALLS_PER_TURN

    def _next(self):
        self._turn += 1
        asyncio.get_running_loop().call_soon(self._next)


class Pair:
    def __init__(self, serve):
        self.tasks = TaskSet()
        self.links = [link.Link(Identity(name, "node", ())) for name in "ab"]
        self.near, _ = (Channel(it, lambda _, call: serve(call), None) for it in self.links)
        for source, sink in self.links, self.links[::-1]:
            self.tasks.start(self._carry(source, sink))

    async def ask(self, kind, size=1):
        body = msgspec.Raw(msgspec.msgpack.encode(b"x" * size))
        return await self.near.ask(Envelope(["b"], "a", NOBODY, kind, body))

    async def _carry(self, source, sink):
        while not source.closed:
            sink._receive(bytes(await source._outgoing(1 << 20)))


def run(test):
    return lambda: asyncio.run(test())


async def started(work):
    tasks = [asyncio.create_task(work(number)) for number in range(MANY)]
    await asyncio.sleep(0)
    return asyncio.gather(*tasks, return_exceptions=True)


@run
async def test_many_who_wait_for_one_change_wake_in_order_and_a_few_at_a_time():
    changes, turns, order = Changes(), Turns(), []

    async def wait(number):
        await changes.next()
        turns.note()
        order.append(number)

    waiting = await started(wait)
    changes.notify()
    await waiting
    turns.check()
    assert order == list(range(MANY))


@run
async def test_many_whose_server_is_away_try_again_a_few_at_a_time():
    turns, failed = Turns(), set()

    async def call(number):
        if number not in failed:
            failed.add(number)
            raise OSError(errno.EHOSTDOWN, "it is away")
        turns.note()

    await (await started(lambda number: patiently(lambda: call(number))))
    turns.check()


@run
async def test_a_shared_wait_is_made_once_and_outlasts_all_but_its_last_user():
    waits, gate, made = SharedWaits(), asyncio.Event(), []

    async def work():
        made.append(asyncio.current_task())
        await gate.wait()
        return "answer"

    first, second = (asyncio.create_task(waits.result("key", work)) for _ in range(2))
    while not made:
        await asyncio.sleep(0)
    first.cancel()
    await asyncio.wait([first])
    gate.set()
    assert (await second, len(made)) == ("answer", 1)
    gate.clear()
    last = asyncio.create_task(waits.result("key", work))
    while len(made) < 2:
        await asyncio.sleep(0)
    last.cancel()
    await asyncio.wait([made[1]])
    assert made[1].cancelled()


@run
async def test_a_flood_of_calls_is_paced_at_both_ends_and_holds_up_no_other_kind():
    began, ended, woken = Turns(), Turns(), Turns()

    async def serve(call):
        if call.kind == "flood":
            began.note()
            try:
                await asyncio.Event().wait()
            finally:
                ended.note()
        return Answers()

    async def ask(_):
        assert (await pair.ask("flood")).failures["b"][0] == errno.EHOSTDOWN
        woken.note()

    pair = Pair(serve)
    asking = await started(ask)
    await pair.ask("other")
    assert began.counts.total() < MANY / 2
    while began.counts.total() < MANY:
        await asyncio.sleep(0)
    pair.tasks.cancel()
    for each in pair.links:
        each.close("the test says so")
    await asking
    while ended.counts.total() < MANY:
        await asyncio.sleep(0)
    for turns in began, ended, woken:
        turns.check()


@pytest.mark.parametrize(("kind", "size"), [("long answer", 1), ("long call", 5000)])
def test_a_message_that_outgrows_a_frame_fails_alone(monkeypatch, kind, size):
    monkeypatch.setattr(link, "MAX_FRAME_BYTES", 4096)
    monkeypatch.setattr(link, "MAX_BACKLOG_BYTES", 4096)

    async def serve(call):
        sizes = {"b": 5000 if call.kind == "long answer" else 3000, "c": 1}
        encode = msgspec.msgpack.encode
        return Answers({name: msgspec.Raw(encode(b"x" * it)) for name, it in sizes.items()})

    async def main():
        pair = Pair(serve)
        answers = await pair.ask(kind, size)
        assert answers.failures["b"][0] == errno.EMSGSIZE
        assert ("c" in answers.results) == (kind == "long answer")
        others = await asyncio.gather(*(pair.ask("together past the backlog") for _ in range(9)))
        assert [it.failures for it in others] == [{}] * 9

    asyncio.run(main())


def test_an_end_that_writes_but_takes_nothing_is_given_up(monkeypatch):
    monkeypatch.setattr(link, "MAX_BACKLOG_BYTES", 10)
    end = link.Link(Identity("a", "node", ()))
    end.send(b"x" * 20)
    for _ in range(link.SILENCE_TICKS):
        assert not end.closed
        end._receive(b"")
        end.tick()
    assert end.closed


def test_long_work_lets_others_run_whenever_its_slice_is_over(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_S", 0)

    async def main():
        turns = Turns()
        async for _ in in_slices(range(MANY)):
            turns.note()
        turns.check()

    asyncio.run(main())


def test_no_collection_looks_at_a_large_heap_and_its_cycles_go_once_no_jobs_explain_it():
    script = """
import asyncio, gc, weakref
from uemfs.daemon import garbage
garbage.SLOW_S = garbage.BUSY_S = garbage.INTERVAL_S = 0
collector = garbage.GarbageCollector()
class Cycle: pass
cycle = Cycle(); cycle.itself = cycle; seen = weakref.ref(cycle)
cycle.heap = [[] for _ in range(500_000)]
assert len(gc.get_objects()) < 50_000
del cycle
async def main():
    jobs = 1000
    task = asyncio.create_task(collector.run(lambda: jobs))
    for _ in range(10):
        await asyncio.sleep(0)
    assert seen()
    jobs = 0
    while seen():
        await asyncio.sleep(0)
asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
