"""The barriers (or fences) at which the ranks of an MPI job exchange keys."""

import errno
from weakref import WeakKeyDictionary

from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.model import events
from uemfs.model.attempt import Attempt
from uemfs.model.resources import Ticket
from uemfs.peer.mesh import Handlers, Origin
from uemfs.pmi.messages import Fence, GetKeys, Keys

MAX_BARRIERS = 10_000
MAX_KEYS_BYTES = 64 << 20


class Barriers:
    def __init__(self, home: Home) -> None:
        self._home = home
        # For each job: the ticket and serial of its next barrier, and the ranks that are there.
        self._arrived: WeakKeyDictionary[HomeJob, tuple[tuple[Ticket, int], dict[int, Keys]]]
        self._arrived = WeakKeyDictionary()

    def handlers(self) -> Handlers:
        return {Fence: self._fence, GetKeys: self._keys}

    async def _keys(self, request: GetKeys, origin: Origin) -> Keys:
        return self._attempt(request.ticket, origin)[1].keys

    async def _fence(self, request: Fence, origin: Origin) -> None:
        job, attempt = self._attempt(request.ticket, origin)
        if request.serial < attempt.fences:
            return
        which, arrived = self._arrived.get(job, (None, {}))
        if which != (request.ticket, attempt.fences):
            self._arrived[job] = (request.ticket, attempt.fences), (arrived := {})
        arrived[request.rank] = request.keys
        if len(arrived) == attempt.size:
            self._pass(job, attempt, {key: it[key] for it in arrived.values() for key in it})
        await job.changes.until(lambda: attempt.fences > request.serial or attempt.outcomes)
        if attempt.fences <= request.serial:
            gone = min(attempt.outcomes)
            if attempt.outcomes[gone].state == "done":  # else its failure aborts the job
                job.abort("failed", f"rank {gone} exited while the others waited for it to join")
            await job.changes.until(lambda: attempt.is_over)

    def _pass(self, job: HomeJob, attempt: Attempt, keys: Keys) -> None:
        size = sum(len(key) + len(value) for key, value in (attempt.keys | keys).items())
        if size > MAX_KEYS_BYTES or attempt.fences >= MAX_BARRIERS:
            limits = f"{MAX_KEYS_BYTES >> 20} MiB of keys and {MAX_BARRIERS} barriers"
            raise OSError(errno.E2BIG, f"PMI takes {limits} from a job")
        job.record(events.Fenced(keys))

    def _attempt(self, ticket: Ticket, origin: Origin) -> tuple[HomeJob, Attempt]:
        job = self._home.find(ticket.job, or_released=True)
        origin.caller.require_owner(job.id, job.state.user, or_admin=False)
        attempt = job.state.attempt
        if not attempt or attempt.ticket != ticket:
            raise OSError(errno.ESTALE, f"this run of {job.id} has been given up")
        return job, attempt
