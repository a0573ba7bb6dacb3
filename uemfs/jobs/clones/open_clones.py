"""A home's side of open clones, whichever server their clients are attached to."""

import asyncio
import errno
from dataclasses import dataclass

from msgspec.structs import replace

from uemfs.jobs.home import Home
from uemfs.jobs.job import HomeJob
from uemfs.model.names import number_of
from uemfs.peer.concurrency import TaskSet
from uemfs.peer.mesh import Addresses, Origin
from uemfs.peer.messages.draining import JobsInUse
from uemfs.peer.messages.submitting import CloneJob, DropUnused, HoldJob, LetGo
from uemfs.peer.own_record import OwnRecord

LOOK_S = 0.5  # between looks at a server whose hold has broken off

_Key = tuple[str, str, str]  # the client's server, its user, and the handle's token


@dataclass
class _CloneEntry:
    job: HomeJob
    calls: int = 0  # by which another server is keeping it up
    awaits_renewal: bool = False  # of its client's certificate

    @property
    def is_void(self) -> bool:
        return self.job.is_erased or not self.job.state.held


class OpenClones:
    def __init__(self, home: Home, profile: OwnRecord) -> None:
        self._home, self._profile, self._mesh = home, profile, home.context.mesh
        self._holds: dict[_Key, _CloneEntry] = {}
        self._tasks = TaskSet()

    @property
    def jobs(self) -> set[str]:
        """Those that are held, ended or not."""
        return {it.job.id for it in self._holds.values() if not it.is_void}

    async def close(self) -> None:
        await self._tasks.close()

    async def clone(self, request: CloneJob, origin: Origin) -> str:
        key, user = _key(request.token, origin), origin.caller.require_user()
        if origin.server != self._mesh.name and not self._profile.record.serves(user):
            raise OSError(errno.EACCES, f"{self._mesh.name} does not serve {user}")
        if key in self._holds:  # the first answer was lost
            return self._holds[key].job.id
        job = await self._home.clone(replace(request.submission, user=user))
        if request.submission.held:
            self._enter(key, job)
        return job.id

    async def hold(self, request: HoldJob, origin: Origin) -> None:
        key = _key(request.token, origin)
        if key not in self._holds:
            job = self._home.find(request.job)
            origin.caller.require_owner(request.job, job.state.user, or_admin=False)
            self._home.open_handle(job)
            self._enter(key, job)
        if not request.stay:
            return
        hold = self._holds[key]
        changes = hold.job.changes
        hold.calls += 1
        try:
            await changes.until(lambda: hold.is_void or key not in self._holds)
        finally:
            hold.calls -= 1
            changes.notify()

    async def let_go(self, request: LetGo, origin: Origin) -> None:
        key = _key(request.token, origin)
        if request.has_expired and key in self._holds:
            self._holds[key].awaits_renewal = True
            self._tasks.start(self._await_renewal(key, self._holds[key]))
        else:
            await self._leave(key)

    async def _await_renewal(self, key: _Key, hold: _CloneEntry) -> None:
        """The job is kept until another handle holds it, or for as long as an ended one is."""
        job, times = hold.job, self._home.context.times
        is_in_use = job.state.has_command or job.watch.has_inner_jobs

        def is_held_anew() -> bool:
            others = (it for it in self._holds.values() if it.job is hold.job)
            return job.open_handles > 1 and not all(it.awaits_renewal for it in others)

        patience_s = times.retention_s if is_in_use else times.hold_grace_s
        await job.changes.until(lambda: hold.is_void or is_held_anew(), patience_s)
        await self._leave(key)

    async def drop_unused(self, request: DropUnused, origin: Origin) -> None:
        job = self._home.find(request.job)
        origin.caller.require_owner(request.job, job.state.user, or_admin=False)
        if not job.state.has_command:
            await self._home.release(job, "its clone was closed with no command")

    async def in_use(self, request: JobsInUse, origin: Origin) -> list[str]:
        held, active = self.jobs, self._home.active
        return [job for job in request.jobs if job in held or number_of(job) in active]

    def _enter(self, key: _Key, job: HomeJob) -> None:
        self._holds[key] = _CloneEntry(job)
        if key[0] != self._mesh.name:
            self._tasks.start(self._watch(key, self._holds[key]))

    async def _leave(self, key: _Key) -> None:
        if hold := self._holds.pop(key, None):
            hold.job.changes.notify()
            await self._home.close_handle(hold.job)

    async def _watch(self, key: _Key, hold: _CloneEntry) -> None:
        """A client cannot come back before its server has, so its grace begins only then."""
        job, times = hold.job, self._home.context.times
        away_s = back_s = 0.0  # counted, not timed, so that our own stall is not blamed on it

        def is_over() -> bool:
            return hold.is_void or hold.awaits_renewal or key not in self._holds

        while not is_over() and back_s < times.hold_grace_s:
            if hold.calls:
                away_s = back_s = 0.0
                await job.changes.until(lambda: not hold.calls or is_over())
                continue
            await asyncio.sleep(LOOK_S)
            if hold.calls or is_over():
                continue
            try:
                await self._mesh.call(key[0], Addresses())
                back_s += LOOK_S
            except OSError as error:
                away_s, back_s = away_s + LOOK_S, 0.0
                is_idle = away_s >= times.lost_after_s and not job.state.has_command
                if is_idle or error.errno == errno.ENOENT:  # the latter: it has been given up
                    break
        if not hold.awaits_renewal:
            await self._leave(key)


def _key(token: str, origin: Origin) -> _Key:
    return origin.server, origin.caller.user, token
