"""What opens over the tables: one job's files, and the question before a kill."""

import asyncio
import os
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Footer, Label

from uemfs.cli.top.widgets import Pager
from uemfs.client.background import in_background
from uemfs.client.session import Session

TAIL_BYTES = 128 << 10
INTERVAL_S = 1.0


class JobFiles(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss", "Back"),
        Binding("o", "choose('stdout')", "Output"),
        Binding("e", "choose('stderr')", "Errors"),
        Binding("i", "choose('info')", "Info"),
        Binding("k", "app.kill", "Kill"),
    ]

    def __init__(self, session: Session, job: str, name: str) -> None:
        super().__init__()
        self.job = job
        self._session, self._first = session, name
        self._pager = Pager()

    def compose(self) -> ComposeResult:
        yield self._pager
        yield Footer()

    def on_mount(self) -> None:
        self.action_choose(self._first)

    def action_choose(self, name: str) -> None:
        self._pager.border_title = f"{self.job} {name}"
        self._pager.show("", at_end=False)
        self._pager.scroll_home(animate=False, immediate=True)
        self.run_worker(self._follow(name), exclusive=True)

    async def _follow(self, name: str) -> None:
        """It holds still while the reader has scrolled back."""
        pager, size = self._pager, None
        while True:
            if size is None or name == "info" or pager.is_vertical_scroll_end:
                reading = in_background(partial(self._read, name, size))
                size, text = await asyncio.wrap_future(reading)
                if text is not None:
                    pager.show(text, at_end=name != "info")
            await asyncio.sleep(INTERVAL_S)

    def _read(self, name: str, known_size: int | None) -> tuple[int | None, str | None]:
        """The file's size, and its text if that has changed."""
        try:
            if name == "info":
                return 0, self._session.read_file(f"proc/{self.job}/info").decode(errors="replace")
            with self._session.open(f"proc/{self.job}/log/{name}", os.O_RDONLY) as file:
                if (size := file.size()) == known_size:
                    return size, None
                start, data = max(0, size - TAIL_BYTES), b""
                while (left := size - start - len(data)) and (more := file.read(size - left, left)):
                    data += more
        except OSError as error:
            return None, f"({error.strerror})"
        earlier = f"({start:,} earlier bytes: see `uem logs {self.job}`)\n" * bool(start)
        return size, earlier + data.decode(errors="backslashreplace") or f"(no {name} so far)"


class Question(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,q,escape", "dismiss(False)"),
    ]

    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def compose(self) -> ComposeResult:
        yield Label(f"{self._text}  y/n", markup=False)
