"""Seeing a job through to its end. Each step looks only at the job's state, so a restarted
daemon takes up wherever the last one stopped."""

import asyncio
import errno
import logging
import math
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from uemfs.jobs.job import SHORTAGES, HomeJob
from uemfs.jobs.lifecycle.placing import place
from uemfs.jobs.lifecycle.silent_nodes import Absences
from uemfs.jobs.recovery.adoption import adopt
from uemfs.jobs.recovery.outdated_list import catch_up
from uemfs.jobs.recovery.reconciling import Reconciler
from uemfs.jobs.tasks.retry import DatabaseRetry
from uemfs.jobs.tasks.task_list import TaskList
from uemfs.model import events
from uemfs.model.job import Attempt
from uemfs.model.outcome import LOST, NOT_RUNNABLE, SIGNALLED, Outcome
from uemfs.model.units import format_number
from uemfs.peer import uptime
from uemfs.peer.concurrency import RETRY_S
from uemfs.peer.messages.node import Kill, Start
from uemfs.peer.messages.registry import Fetch
from uemfs.peer.requests import TOP

QUEUE_IDLE_FACTOR = 10  # a job from `queue/` holds nothing, so it may wait longer for a command
DISK_RETRY_S = 1.0

_STORE_FAULTS = (errno.ENOSPC, errno.EIO, *SHORTAGES)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self,
        job: HomeJob,
        on_start: Callable[[], None],
        tasks: TaskList,
        absences: Absences,
        reconciler: Reconciler,
    ) -> None:
        self._job, self._state, self._mesh = job, job.state, job.context.mesh
        self._times = job.context.times
        self._on_start, self._tasks, self._absences = on_start, tasks, absences
        self._reconciler = reconciler
        self._was_list = job.state.is_list  # when it was stored, if it has been recovered
        self._begun: Attempt | None = None  # the last in which tasks were dealt
        self._due: dict[str, float] = {}  # when each silent node was found able to report

    async def run(self) -> None:
        while not self._state.outcome:
            try:
                self._tasks.recover()
                await self._attempt()
                await self._tasks.end_run()
                await self._conclude()
            except OSError as error:  # the store takes no more; all else is dealt with below
                log.warning("%s cannot go on yet: %s", self._job.id, error.strerror)
                await asyncio.sleep(DISK_RETRY_S)

    async def _attempt(self) -> None:
        job, state = self._job, self._state
        job.statuses, job.is_launched, job.start_fault = {}, False, None
        job.is_start_dated = False
        job.heard = dict.fromkeys(state.run.placed.nodes if state.run else (), uptime.now())
        await self._await_command()
        while not state.run and not state.abort:
            await self._reconciler.await_nodes(job, lambda: job.unrecorded)
            if job.unrecorded and not state.abort:
                adopt(job)
                job.heard = dict.fromkeys(state.run.placed.nodes if state.run else (), uptime.now())
            elif not state.abort:
                await self._place()
        if run := state.run:
            if not state.abort and not state.started:
                job.record(events.Started())
            if state.started:
                self._on_start()
                await (self._supervise_list if state.is_list else self._supervise)(run)
            else:
                await self._mesh.scatter(run.placed.nodes, Kill(run.placed.ticket), job.owner)

    async def _place(self) -> None:
        try:
            await place(self._job, wait=True)
        except OSError as error:
            if error.errno in _STORE_FAULTS:
                raise
            self._job.abort("failed", f"it cannot be placed: {error.strerror}", final=True)
        if run := self._state.run:
            self._reconciler.dismiss(self._job)
            await self._job.context.store.safeguard.secure(self._job.number)
            self._job.heard = dict.fromkeys(run.placed.nodes, uptime.now())
            # How many `cpus=all` is was unknown when the settings were made.
            if shortage := self._state.settings.shortage(run.placed.amounts["cpus"]):
                self._job.abort("failed", f"procs and threads: {shortage}", final=True)

    async def _await_command(self) -> None:
        job, state, run = self._job, self._state, self._state.run
        idle_s = self._times.idle_release_s * (1 if run else QUEUE_IDLE_FACTOR)
        limit_s = (run.placed.time_s if run else None) or math.inf
        ends = time.monotonic() + limit_s - (time.time() - run.placed_at) if run else math.inf
        in_use_at, in_use = uptime.now(), False
        while not state.has_command and not state.abort:
            if absent := await self._absent():
                return job.abort("lost", next(iter(absent.values())), final=True)
            if state.has_command or state.abort:
                break
            now, was_in_use = uptime.now(), in_use
            in_use = state.held or any(status.has_inner for status in job.statuses.values())
            if in_use or was_in_use:
                in_use_at = now
            time_left_s = ends - time.monotonic()
            idle_left_s = math.inf if in_use else in_use_at + idle_s - now
            if time_left_s <= 0:
                job.abort("timeout", f"its time limit of {format_number(limit_s)} s ran out", True)
            elif idle_left_s <= 0:
                job.abort("killed", f"it had no command for {format_number(idle_s)} s", final=True)
                job.record(events.Released())
            else:
                await job.next_changes(min(time_left_s, idle_left_s, self._patience_left_s()))
        return None

    async def _supervise_list(self, run: Attempt) -> None:
        job, reconciler = self._job, self._reconciler
        if self._was_list and reconciler.doubts(job):
            await reconciler.await_nodes(job, lambda: reconciler.is_outdated)
            if reconciler.is_outdated and not run.is_outdated and self._begun is not run:
                job.record(events.Outdated())
        if not run.is_outdated:
            self._begun = run
            self._tasks.begin_run()
            return await self._supervise(run)
        booking = job.tasks.start(
            DatabaseRetry(job).repeat(lambda: catch_up(job, run, self._tasks))
        )
        try:
            await self._supervise(run)
            await booking
        finally:
            booking.cancel()

    async def _supervise(self, run: Attempt) -> None:
        job, state = self._job, self._state
        unstarted = set(run.unfinished())  # a start is safe to repeat, so all are asked
        unkilled = set(unstarted)
        while not run.is_over:
            busy = run.unfinished()
            job.heard = {node: job.heard[node] for node in busy}
            for node, why in (await self._absent()).items():
                self._write_off(run, node, Outcome("lost", LOST, why))
            self._judge(run)
            for node in [node for node, status in job.statuses.items() if status.unstarted]:
                del job.statuses[node]  # a restart may have undone what it had been asked
                unstarted.add(node)
                unkilled.add(node)
            todo, order = (unkilled, self._kill) if state.abort else (unstarted, self._start)
            todo.intersection_update(run.unfinished())
            if todo:
                todo -= await order(run, todo)
                job.is_launched = True
                job.changes.notify()
                if todo:
                    await job.next_changes(RETRY_S)
            elif not run.is_over:
                await job.next_changes(self._patience_left_s())
        self._judge(run)

    async def _start(self, run: Attempt, nodes: set[str]) -> set[str]:
        """The result, here and in `_kill`, is the nodes that need not be asked again."""
        job, state = self._job, self._state
        request = Start(
            run.placed.ticket,
            run.placed.nodes,
            state.argv,
            state.settings,
            state.inherited,
            state.variables,
            state.submission.has_input,
            state.is_boot,
            tuple(state.splices),
        )
        answers = await self._mesh.scatter(nodes, request, job.owner)
        for node in await self._unknown(answers):
            del answers[node]
        for node, answer in answers.items():
            if not isinstance(answer, OSError):
                job.heard[node] = uptime.now()
            elif answer.errno == errno.ENOENT:
                self._write_off(run, node, Outcome("lost", LOST, str(answer.strerror)))
            elif not _is_away(answer):
                reason, number = f"{node} cannot start it: {answer.strerror}", answer.errno or 0
                self._write_off(run, node, Outcome("failed", NOT_RUNNABLE, reason, number))
            if answer and not isinstance(answer, OSError):
                job.start_fault = next(iter(answer.values()))
        return {node for node, answer in answers.items() if not _is_away(answer)}

    async def _unknown(self, answers: Mapping[str, object]) -> set[str]:
        """Those whose ENOENT is from a registry that they have yet to join."""
        names = {node for node, it in answers.items() if isinstance(it, FileNotFoundError)}
        if names:
            with suppress(OSError):
                names -= {it.name for it in await self._mesh.call(TOP, Fetch(list(names)))}
        return names

    async def _kill(self, run: Attempt, nodes: set[str]) -> set[str]:
        answers = await self._mesh.scatter(nodes, Kill(run.placed.ticket), self._job.owner)
        for node, had_started in answers.items():
            if had_started is False:
                outcome = Outcome("killed", SIGNALLED + signal.SIGTERM, "killed before it started")
                self._write_off(run, node, outcome)
        return {node for node, answer in answers.items() if not _is_away(answer)}

    def _write_off(self, run: Attempt, node: str, outcome: Outcome) -> None:
        if outcome.errno:
            self._job.start_fault = outcome
        for rank in run.unfinished_on(node):
            self._job.record(events.Exited(rank, outcome))

    def _judge(self, run: Attempt) -> None:
        """End the rest of a group that cannot do without the member that has ended."""
        state = self._state
        for rank, outcome in () if state.abort or run.size == 1 else run.outcomes.items():
            has_failed = (state.settings.failfast or state.settings.mpi) and outcome.state != "done"
            # The other nodes of a list take over from one whose disk is full.
            is_fatal = outcome.errno and not (state.is_list and outcome.errno in _NO_ROOM)
            if is_fatal or ((has_failed or outcome.state == "lost") and not state.is_list):
                return self._job.abort(outcome.state, state.blame(rank))
        return None

    async def _conclude(self) -> None:
        job, state = self._job, self._state
        if self._reconciler.is_outdated and state.may_run_again and state.verdict().exit:
            await self._reconciler.await_nodes(job, lambda: job.unrecorded)
        if state.tally and not state.tally.settled and state.verdict().state == "done":
            job.abort(
                "lost", "its nodes ran no more tasks while its home lacked it", preempted=True
            )
        outcome, is_final = state.verdict(), state.abort and state.abort.final
        has_run_again = any(it.is_kept for _, it in job.unrecorded.values()) and not is_final
        if state.may_retry(outcome) or has_run_again:
            log.info("%s will run again: %s", job.id, outcome.reason)
            job.record(events.Retried(outcome.reason))
        else:
            job.record(events.Ended(outcome), run.ended_at if (run := self._state.run) else None)
            level = logging.DEBUG if outcome.state == "done" else logging.INFO
            log.log(
                level, "%s of %s is %s: %s", job.id, job.owner.user, outcome.state, outcome.reason
            )

    async def _absent(self) -> dict[str, str]:
        """The nodes that are to be given up, each with the reason."""
        latest = uptime.now() - self._times.lost_after_s
        silent = [node for node, heard in self._job.heard.items() if heard <= latest]
        reasons = await asyncio.gather(*map(self._why_lost, silent)) if silent else []
        return {node: why for node, why in zip(silent, reasons, strict=True) if why}

    async def _why_lost(self, node: str) -> str:
        """Empty if it is not, after all."""
        job, heard = self._job, self._job.heard[node]
        if heard == -math.inf:
            return job.why_given_up or f"an admin gave up the node {node}"
        finding = await self._absences.check(node, job.id)
        if job.heard[node] != heard:
            return ""
        if finding == "away":
            return f"the node {node} was away for {format_number(self._times.lost_after_s)} s"
        # One that has the job may only just have come back, or have just an earlier run of it.
        if finding == "lacks the job" or (
            finding == "has the job" and self._due.get(node) == heard
        ):
            return f"the node {node} has lost its record of it"
        job.heard[node] = uptime.now()
        if finding == "has the job":
            self._due[node] = job.heard[node]
        return ""

    def _patience_left_s(self) -> float:
        earliest = min(self._job.heard.values(), default=math.inf)
        return max(0.01, earliest + self._times.lost_after_s - uptime.now())


def _is_away(answer: object) -> bool:
    return isinstance(answer, OSError) and answer.errno in (errno.EHOSTDOWN, *SHORTAGES)
