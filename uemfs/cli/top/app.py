"""The screen of `uem top`. All reading is done by threads, so that no server can hold up a key."""

import asyncio
import threading
import time
from typing import ClassVar, NoReturn

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.widgets import Footer, Input, Label

from uemfs.cli import signals
from uemfs.cli.streams import printable
from uemfs.cli.top import columns
from uemfs.cli.top.job_ids import JobIds
from uemfs.cli.top.poller import ClusterPoller, ClusterState
from uemfs.cli.top.screens import JobFiles, Question
from uemfs.cli.top.widgets import RowTable
from uemfs.client.background import in_background
from uemfs.client.cluster import Cluster
from uemfs.client.session import Session
from uemfs.model.query import parse

SETTLE_S = 0.03  # keys that repeat faster than this cause one reading
MAX_NOTE_CHARS = 400


class Polled(Message):
    def __init__(self, snapshot: ClusterState, error_text: str = "") -> None:
        super().__init__()
        self.snapshot, self.error_text = snapshot, error_text


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#started"
    CSS = """
    RowTable, Pager { border-top: solid $primary; border-title-style: bold; scrollbar-size: 1 1; }
    RowTable { overflow: hidden auto; height: 1fr; min-height: 3; }
    RowTable:focus { border-top: double $primary; }
    #note { height: 1; width: 1fr; }
    #note.error { color: ansi_red; text-style: bold; }
    JobFiles { background: $background; }
    Question { align: center middle; }
    Question Label { border: round $primary; padding: 1 2; max-width: 90%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("ctrl+z", "suspend_process", show=False, priority=True),
        Binding("enter,o", "open('stdout')", "Output", key_display="enter"),
        Binding("e", "open('stderr')", "Errors"),
        Binding("i", "open('info')", "Info"),
        Binding("k", "kill", "Kill"),
        Binding("slash", "ask_terms", "Filter"),
        Binding("escape", "filter('')", show=False),
        Binding("r", "relist", "Refresh"),
    ]

    def __init__(self, session: Session, terms: str, interval_s: float) -> None:
        super().__init__()
        self.theme = "ansi-dark"  # the terminal's own colours
        self._session, self._cluster = session, Cluster(session)
        self._poller, self._interval_s = ClusterPoller(self._cluster, terms), interval_s
        self._nodes_table = RowTable(columns.NODES, "nodes")
        self._started_table = RowTable(columns.STARTED, "started")
        self._waiting_table = RowTable(columns.WAITING, "waiting")
        self._note = Label(id="note", markup=False)
        self._terms = Input(placeholder="terms, such as user=alice/name~^sweep", compact=True)
        self._terms.display = False
        self._last = Polled(ClusterState())
        self._wanted: list[str] = []
        self._wake = threading.Event()
        self._next_poll = 0.0
        self.signalled = 0

    def compose(self) -> ComposeResult:
        yield Vertical(self._nodes_table, self._started_table, self._waiting_table)
        yield from (self._note, self._terms, Footer())

    def on_mount(self) -> None:
        loop = asyncio.get_running_loop()

        def leave(number: int) -> None:  # with the terminal as it was
            signals.die_soon(number)
            self.signalled = number
            loop.call_soon_threadsafe(self.exit)

        signals.handle(signals.FATAL, leave)
        for work in self._poller.follow_events, self._watch:
            self.run_worker(asyncio.wrap_future(in_background(work)))  # a crash is then shown

    def _watch(self) -> NoReturn:
        poller = self._poller
        while True:
            self._wake.clear()
            try:
                if is_due := time.monotonic() >= self._next_poll:
                    self._next_poll = time.monotonic() + self._interval_s
                    for _ in poller.poll():
                        self._read_jobs(afresh=False)
                self._read_jobs(afresh=is_due)
            except OSError as error:
                self.post_message(Polled(poller.snapshot, error.strerror or str(error)))
            if self._wake.wait(max(0.0, self._next_poll - time.monotonic())):
                time.sleep(SETTLE_S)

    def _read_jobs(self, afresh: bool) -> None:
        snapshot, missing = self._poller.read_jobs(self._wanted, afresh), self._poller.missing
        self.post_message(Polled(snapshot, str(missing.strerror) if missing else ""))

    def on_polled(self, polled: Polled) -> None:
        self._last, snapshot = polled, polled.snapshot
        self._nodes_table.show(columns.nodes_title(snapshot), list(snapshot.nodes), snapshot.nodes)
        self._started_table.show(columns.started_title(snapshot), snapshot.started, snapshot.jobs)
        self._waiting_table.show(columns.waiting_title(snapshot), snapshot.waiting, snapshot.jobs)
        self.on_row_table_moved()

    def on_row_table_moved(self) -> None:
        wanted = [*self._started_table.in_sight, *self._waiting_table.in_sight]
        if wanted != self._wanted:
            self._wanted = wanted
            self._wake.set()
        terms, reason = self._poller.job_ids.terms, self._chosen_info().get("reason", "")
        note = self._last.error_text or f"[{terms}] " * bool(terms) + reason
        if (note := printable(note[:MAX_NOTE_CHARS])) != self._note.content:
            self._note.update(note)
        self._note.set_class(bool(self._last.error_text), "error")

    def action_open(self, name: str) -> None:
        if self.focused is self._nodes_table and self._nodes_table.chosen:
            self.action_filter(f"nodes={self._nodes_table.chosen}")
        elif job := self._chosen_job():
            self.push_screen(JobFiles(self._session, job, name))

    def action_kill(self) -> None:
        if not (job := self._chosen_job()):
            return
        info = self._last.snapshot.jobs.get(job, {})
        about = f" ({info['name'][:60]}, of {info['user']})" if "name" in info else ""

        def answered(is_sure: bool | None) -> None:
            if is_sure:
                self.run_worker(self._kill(job))

        self.push_screen(Question(printable(f"Kill {job}{about}?")), answered)

    async def _kill(self, job: str) -> None:
        try:
            await asyncio.wrap_future(in_background(self._cluster.job(job).kill))
        except OSError as error:
            self._complain(error)

    def action_ask_terms(self) -> None:
        self._terms.display, self._terms.value = True, self._poller.job_ids.terms
        self._terms.focus()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.action_filter(event.value.strip())

    def action_filter(self, terms: str) -> None:
        try:
            parse(tuple(filter(None, terms.split("/"))))
        except OSError as error:
            return self._complain(error)
        self._terms.display = False
        self._started_table.focus()
        if terms != self._poller.job_ids.terms:
            self._poller.job_ids = JobIds(self._cluster, terms)
            self.action_relist()
        return None

    def action_relist(self) -> None:
        self._poller.job_ids.invalidate()
        self._next_poll = 0.0
        self._wake.set()

    def _chosen_job(self) -> str | None:
        if isinstance(self.screen, JobFiles):
            return self.screen.job
        table = self.focused
        is_of_jobs = table is not self._nodes_table
        return table.chosen if isinstance(table, RowTable) and is_of_jobs else None

    def _chosen_info(self) -> dict[str, str]:
        snapshot = self._last.snapshot
        if self.focused is self._nodes_table:
            return snapshot.nodes.get(self._nodes_table.chosen or "", {})
        return snapshot.jobs.get(self._chosen_job() or "", {})

    def _complain(self, error: OSError) -> None:
        self.notify(printable(error.strerror or str(error)), severity="error", markup=False)
