"""The order of merged output over several runs, with a stand-in for the nodes' answers."""

import asyncio
import errno
from types import SimpleNamespace

import pytest

from uemfs.jobs.streams.output_order import OutputOrder
from uemfs.model import events
from uemfs.model.job import JobState
from uemfs.model.outcome import LOST, Outcome
from uemfs.model.resources import Ticket
from uemfs.peer.concurrency import Changes, TaskSet
from uemfs.peer.messages.node import OutputSpan

AWAY = OSError(errno.EHOSTDOWN, "it is away")
UNKNOWN = OSError(errno.ENOENT, "no server has that name")
GONE = Outcome("lost", LOST, "its node was away")


class Scene:
    """A job whose calls to nodes wait until the test answers them."""

    def __init__(self):
        self.state = JobState("root.1", events.Submitted("ann", (), "queue"), 0)
        self.state.apply(events.Configured(events.JobSettings(retry=2)), 0)
        self.changes, self.tasks = Changes(), TaskSet()
        self.next_changes = self.changes.next
        self.number, self.owner, self.is_erased = 1, None, False
        self.context = SimpleNamespace(mesh=self, store=self)
        self._calls, self._pieces = asyncio.Queue(), []

    async def call(self, node, request, caller):
        self._calls.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await answer

    def pieces(self, number, stream, offset, limit):
        return [it for it in self._pieces if it.position + it.size > offset]

    def add_pieces(self, number, stream, pieces):
        self._pieces += pieces

    @property
    def merged(self):
        """The run and the size of each piece."""
        return [(it.member.ticket.serial, it.size) for it in self._pieces]

    def record(self, *happened):
        for event in happened:
            self.state.apply(event, 1)
        self.changes.notify()

    def run_on(self, *nodes):
        if self.state.attempt:
            self.record(events.Retried("it was lost"))
        ticket = Ticket("root.1", "0", len(self.state.attempts) + 1)
        self.record(events.Placed(ticket, nodes, {"cpus": 1}), events.Started())

    def read(self, order, offset=0):
        return asyncio.create_task(order.pieces(offset, follow=True))

    async def asked(self):
        return await asyncio.wait_for(self._calls.get(), 10)


def line(end, last=False):
    return OutputSpan(end, 1, False, last, end)


@pytest.mark.parametrize("error", [AWAY, UNKNOWN])
def test_no_failed_call_ends_the_output_of_a_member_that_runs(error):
    async def play():
        scene = Scene()
        scene.run_on("a")
        scene.record(events.Exited(0, GONE))
        scene.run_on("a")
        reading = scene.read(OutputOrder(scene, "stdout"))
        (await scene.asked()).set_exception(error)
        (await scene.asked()).set_result(line(5))
        assert (await reading).lost == []
        assert scene.merged == [(2, 5)]

    asyncio.run(play())


def test_a_late_answer_of_a_lost_member_stays_out_of_the_next_run():
    async def play():
        scene = Scene()
        scene.run_on("a")
        reading = scene.read(order := OutputOrder(scene, "stdout"))
        late = await scene.asked()
        scene.record(events.Exited(0, GONE))
        scene.run_on("b")
        (await scene.asked()).set_result(line(5))
        assert (await reading).lost == ["a"]
        reading = scene.read(order, 5)
        late.set_result(line(3))
        (await scene.asked()).set_result(line(9))
        await reading
        assert scene.merged == [(2, 5), (2, 4)]

    asyncio.run(play())


def test_a_restarted_home_does_not_go_back_to_a_run_that_it_had_passed_over():
    async def play():
        scene = Scene()
        scene.run_on("a")
        scene.record(events.Exited(0, Outcome("lost", LOST, stdout_size=3)))
        scene.run_on("b")
        reading = scene.read(OutputOrder(scene, "stdout"))
        (await scene.asked()).set_exception(AWAY)
        (await scene.asked()).set_result(line(5))
        await reading
        reading = scene.read(OutputOrder(scene, "stdout"), 5)
        (await scene.asked()).set_result(line(9))
        await reading
        assert scene.merged == [(2, 5), (2, 4)]

    asyncio.run(play())
