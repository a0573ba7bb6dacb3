"""Starts members under shepherds, and finds them again after a restart."""

import asyncio
import errno
import math
import os
import secrets
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from uemfs.node.running import endings
from uemfs.node.running.accounts import Account, Accounts
from uemfs.node.running.cgroups import CgroupPlan, Cgroups
from uemfs.node.running.connection import ShepherdConnection
from uemfs.node.running.files import MemberFiles, MemberRecord, keys_in
from uemfs.node.running.launch import Launch
from uemfs.node.running.leftovers import kill_leftovers
from uemfs.node.running.orders import order_for
from uemfs.node.running.process import Process
from uemfs.node.running.shares import DiskShares
from uemfs.node.running.shepherds import Shepherds, heed
from uemfs.node.running.spool_epoch import era_of
from uemfs.node.shepherd import wire
from uemfs.node.shepherd.record import Ending

START_WAIT_S = 1.0  # after this a member that is stuck on a path or a name counts as running
_HANDOVER_ATTEMPTS = 3
_MARK_BITS = 62
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_PASSING_RETRY_S = 0.2

T = TypeVar("T")
_Life = Coroutine[Any, Any, Ending]


class Runner:
    furnish: Callable[[Launch, Account], Awaitable[Launch]]  # for a launch that borrows files

    def __init__(self, directory: Path, python: str = sys.executable) -> None:
        self._python = python
        self._directory = os.path.realpath(directory)
        self._accounts = Accounts()
        self._shares = DiskShares(f"{self._directory}/shares")
        self._running: dict[str, tuple[Process, asyncio.Task[None]]] = {}
        self.unenforced: tuple[str, ...] = ()  # of "cpus" and "mem"
        self.era = ""

    async def start(self) -> None:
        await asyncio.to_thread(self._open)

    async def close(self) -> None:
        """Members that are running go on, to be adopted."""
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._shepherds.close()
        await self.cgroups.close()

    def keys(self) -> list[str]:
        return keys_in(self._directory)

    async def spawn(self, key: str, launch: Launch, on_change: Callable[[], None]) -> Process:
        """Return once the program has started, or with `outcome` saying why it could not.

        A key that has been used starts nothing: its member is adopted. `on_change` is called
        only for changes after the return.
        """
        files, mark = (
            MemberFiles(self._directory, key),
            1 << _MARK_BITS | secrets.randbits(_MARK_BITS),
        )
        plan = self.cgroups.plan(f"{mark:x}", launch)
        limit_s = math.inf if launch.time_limit_s is None else launch.time_limit_s
        limits = time.monotonic() + limit_s, launch.kill_grace_s
        record = MemberRecord(mark, launch.transient, *limits, cgroups=tuple(plan.directories))
        process = self._process(key, files, record)
        try:
            files.create(record)
            for splice in launch.splices:
                process.pipes[splice] = _own_end(splice.is_input)
        except OSError as error:
            self.cgroups.release(plan.directories)
            if error.errno == errno.EEXIST:
                return await self.adopt(key, on_change)
            process.end(endings.outcome(endings.refused(error)))
            return process
        life = self._launch(process, files, record, launch, plan)
        return await self._follow(key, process, life, on_change, lambda channel: channel.started)

    async def adopt(self, key: str, on_change: Callable[[], None]) -> Process:
        """Find a member again: running, ended, or lost, and then with its leftovers killed."""
        if key in self._running:
            return self._running[key][0]
        files = MemberFiles(self._directory, key)
        try:
            record = await _patiently(files.load)
        except OSError as error:
            record = MemberRecord(ending=endings.unreadable(files, error))
        if key in self._running:  # since that had to wait
            return self._running[key][0]
        process = self._process(key, files, record)
        if record.ending and not self._shepherds.has_socket(files):
            process.end(endings.outcome(record.ending))
            return process
        life = self._rejoin(process, files, record)
        return await self._follow(key, process, life, on_change, lambda channel: channel.answered)

    def never_began(self, key: str, era: str) -> bool:
        """Whether it is certain that this adopted member, spawned in that era, has not run."""
        files = MemberFiles(self._directory, key)
        with suppress(OSError):
            is_gone = key not in self._running and not self._shepherds.has_socket(files)
            return era == self.era and is_gone and files.show_no_start()
        return False

    async def discard(self, key: str) -> None:
        """Delete an ended member's files."""
        if key in self._running:
            raise OSError(errno.EBUSY, f"{key} is still running: kill it first")
        await asyncio.to_thread(MemberFiles(self._directory, key).delete)
        self._shares.forget(key)

    def _process(self, key: str, files: MemberFiles, record: MemberRecord) -> Process:
        process = Process(files, record)
        process.recount = partial(self._shares.count, key, files)
        return process

    def _open(self) -> None:
        sockets = f"{self._directory}/sockets"
        os.makedirs(sockets, exist_ok=True)
        os.chmod(self._directory, 0o700)
        self.era = era_of(self._directory)
        self.cgroups = Cgroups(f"{os.stat(sockets).st_ino} {self._directory}")
        # First, so that the zygote is born where the daemon has moved to.
        running = set(os.listdir(sockets))
        self.cgroups.open(in_use=self._cgroups_of(running))
        self._shares.recount(
            ((it, MemberFiles(self._directory, it)) for it in self.keys()), running
        )
        self.unenforced = self.cgroups.unenforced
        self._shepherds = Shepherds(sockets, self._python)

    def _cgroups_of(self, sockets: set[str]) -> set[str]:
        """Those of the members whose shepherds have one of these, and have not ended."""
        found: set[str] = set()
        for key in self.keys() if sockets else ():
            if (files := MemberFiles(self._directory, key)).socket_name in sockets:
                with suppress(OSError):
                    if not (record := files.load()).ending:
                        found.update(record.cgroups)
        return found

    async def _follow(
        self,
        key: str,
        process: Process,
        life: _Life,
        on_change: Callable[[], None],
        is_ready: Callable[[ShepherdConnection], bool],
    ) -> Process:
        waiting = True

        def changed() -> None:
            if not waiting:
                on_change()

        async def live() -> None:
            try:
                process.end(outcome := endings.outcome(await life))
                if outcome.stdout_size or outcome.stderr_size or process.spool("reports").size:
                    process.recount()
            finally:
                del self._running[key]
            changed()

        process.channel = channel = ShepherdConnection(changed)
        self._running[key] = process, asyncio.create_task(live())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(START_WAIT_S):
                    while not (process.outcome or process.staging or is_ready(channel)):
                        await channel.news()
        finally:
            waiting = False
        return process

    async def _launch(
        self,
        process: Process,
        files: MemberFiles,
        record: MemberRecord,
        launch: Launch,
        plan: CgroupPlan,
    ) -> Ending:
        channel, ending = process.channel, None
        assert channel
        try:
            async with asyncio.timeout(None) as patience:
                process.abort = lambda: patience.reschedule(0)
                account = await self._accounts.find(launch.user)
                if launch.borrowing:
                    process.staging = launch.borrowing.takes_time
                    channel.wake()
                    launch = await self.furnish(launch, account)
            process.abort, process.staging = None, False
            uid = account.credentials[0] if account.credentials else os.geteuid()
            share = self._shares.directory_of(uid)
            order = order_for(files, record, launch, account, plan, share, process.pipes)
            opening = wire.encode(wire.START, vars(order))
            for _ in range(_HANDOVER_ATTEMPTS):
                with await self._shepherds.summon(files) as connection:
                    ending = await heed(process, files, record, connection, opening)
                # A shepherd answers before it starts anything; this one went with its zygote.
                if ending or channel.answered:
                    break
        except TimeoutError:
            process.abort = None
            files.save_ending(ending := endings.KILLED_UNSTARTED)
        except OSError as error:
            process.abort = None
            files.save_ending(ending := endings.refused(error))
        ending = ending or endings.orphaned(files)
        # A cgroup in which a process was killed for memory would have the next member blamed.
        is_clean = channel.started and not ending[2]
        return await self._clear(files, record, ending, plan if is_clean else None)

    async def _rejoin(self, process: Process, files: MemberFiles, record: MemberRecord) -> Ending:
        assert process.channel
        for stream, before in enumerate(record.dropped):
            process.channel.send(wire.DROP, stream, before)
        ending = None
        with (
            suppress(ConnectionRefusedError, FileNotFoundError),
            await _patiently(partial(self._shepherds.connect, files)) as connection,
        ):
            ending = await heed(process, files, record, connection)
        return await self._clear(files, record, ending or endings.orphaned(files), None)

    async def _clear(
        self, files: MemberFiles, record: MemberRecord, ending: Ending, proven: CgroupPlan | None
    ) -> Ending:
        if ending[-1] and record.mark:
            await asyncio.to_thread(kill_leftovers, record.mark, list(record.cgroups))
            files.save_ending(ending := (*ending[:-1], False))
        self._shepherds.remove_socket(files)
        self.cgroups.release(list(record.cgroups), proven)
        return ending


async def _patiently(action: Callable[[], T]) -> T:
    """That the daemon is short of descriptors or memory says nothing about a member."""
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in _PASSING:
                raise
        await asyncio.sleep(_PASSING_RETRY_S)


def _own_end(is_input: bool) -> int:
    """Of a new pipe. The shepherd opens the other end through /proc."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    os.close(reading if is_input else writing)
    return writing if is_input else reading
