"""Reserving and starting a job on one node in one message.

The offer is stored before that message is sent. Until the node has said that it never started the
job, the job goes nowhere else.
"""

import asyncio
import time

from msgspec.structs import replace

from uemfs.jobs.job import HomeJob
from uemfs.jobs.members import app_numbers
from uemfs.model import events
from uemfs.model.attempt import Attempt
from uemfs.model.job import JobState
from uemfs.model.resources import Amounts, Ticket
from uemfs.peer.concurrency import TaskSet, quietly
from uemfs.peer.mesh import Mesh
from uemfs.peer.messages.launch import DiscardAll, Launch, Launched
from uemfs.peer.messages.node import Discard, Reserve, Start
from uemfs.peer.requests import Caller

DISCARD_DELAY_S = 0.05


def may_launch(state: JobState) -> bool:
    """Not if the start needs the home to know the attempt, nor once an index has been wrong."""
    settings, query = state.settings, state.query
    if not state.argv or query.num != 1 or state.rejected or "beside" in query.requests:
        return False
    may_lack_cpus = query.whole and (settings.procs or settings.threads)
    return not (state.splices or settings.mpi or settings.loans or may_lack_cpus)


def start_request(
    job: HomeJob, ticket: Ticket, nodes: tuple[str, ...], by_digest: bool = False
) -> Start:
    """Raises EBADMSG if its environment is damaged."""
    state, inherited = job.state, job.state.inherited
    if inherited.digest and not by_digest:
        environment = job.context.store.environments.get(inherited.digest)
        inherited = replace(inherited, environment=environment)
    variables = state.variables
    if state.earlier_attempts:  # as variables, these pass through a node of any release
        variables = variables | {b"UEM_ATTEMPT": b"%d" % (len(state.earlier_attempts) + 1)}
    if state.attempt and state.attempt.placed.master:
        host, _, port = state.attempt.placed.master.encode().rpartition(b":")
        variables = variables | {b"UEM_MASTER_ADDR": host, b"UEM_MASTER_PORT": port}
    return Start(
        ticket,
        nodes,
        state.argv,
        state.settings,
        inherited,
        variables,
        state.takes_stdin,
        state.is_boot,
        tuple(state.splices),
        script=state.script,
        members=state.members,
        apps=app_numbers(state),
    )


def start_under(job: HomeJob, attempt: Attempt, ticket: Ticket) -> Start:
    """For the nodes of the attempt that have that ticket."""
    nodes = attempt.nodes
    for node in (it.placed.nodes[0] for it in attempt.added if it.placed.ticket == ticket):
        # A node takes its rank from its first mention, and it may have been a member before.
        other, last = next((it for it in nodes if it != node), node), attempt.ranks_on(node).start
        nodes = tuple(other if it == node and at < last else it for at, it in enumerate(nodes))
    return start_request(job, ticket, nodes)


async def launch(job: HomeJob, offer: events.Offered, again: bool) -> Launched:
    """After an error the job may be running, and only a call with `again` can tell."""
    ticket, nodes, state = offer.placed.ticket, offer.placed.nodes, job.state
    reserve = Reserve(ticket, offer.want, max(0.0, time.time() - state.submitted_at), False)
    start = start_request(job, ticket, nodes, by_digest=True)
    request = Launch(reserve, start, offer.era, again, job.wants_output)
    answer = await job.context.mesh.call(nodes[0], request, job.owner)
    if answer.lacks_environment:
        request.start = start_request(job, ticket, nodes)
        answer = await job.context.mesh.call(nodes[0], request, job.owner)
    return answer


def accept_offer(job: HomeJob, granted: Amounts | None = None, *then: events.Event) -> None:
    """Make it the job's attempt, since it has started or may have."""
    offer, at = job.state.offer, job.state.offered_at
    assert offer
    placed = offer.placed
    if granted:
        placed = replace(placed, amounts={key: granted[key] for key in placed.amounts})
    now = max(time.time(), at)
    job.record_all([(at, placed), (at, events.Started()), *((now, it) for it in then)])
    job.watch.begin(placed.nodes)
    job.watch.on_launched()


class Discards:
    """Telling nodes of releases. Those of launched jobs share a message to their node."""

    def __init__(self, mesh: Mesh, tasks: TaskSet) -> None:
        self._mesh, self._tasks = mesh, tasks
        self._due: dict[tuple[str, Caller], list[Ticket]] = {}

    def add(self, attempt: Attempt, owner: Caller) -> None:
        if attempt.was_offered:
            self._add_launched(attempt.nodes[0], owner, attempt.ticket)
        else:
            for placed in attempt.placed, *(it.placed for it in attempt.added):
                self._tasks.start(self._mesh.scatter(placed.nodes, Discard(placed.ticket), owner))

    def _add_launched(self, node: str, owner: Caller, ticket: Ticket) -> None:
        if (node, owner) not in self._due:
            self._due[node, owner] = []
            self._tasks.start(self._send(node, owner))
        self._due[node, owner].append(ticket)

    async def _send(self, node: str, owner: Caller) -> None:
        await asyncio.sleep(DISCARD_DELAY_S)
        await quietly(self._mesh.call(node, DiscardAll(self._due.pop((node, owner))), owner))
