"""Views that draw only the lines on the screen, and take no text for markup or control codes."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from uemfs.cli.ps_nodes import Columns, Info
from uemfs.cli.streams import printable

MAX_LINE_CHARS = 2000
CELLS_ACROSS = 7  # no column but the last is wider than this part of the screen
LEAST_CUT = 12

_HEADING, _CURSOR = Style(bold=True), Style(reverse=True)
_LOOKS = {
    **dict.fromkeys(("done", "unknown"), Style(dim=True)),
    **dict.fromkeys(("failed", "killed", "timeout", "lost", "down"), Style(color="red")),
    **dict.fromkeys(("stopped", "draining", "drained"), Style(color="yellow")),
}


class RowTable(ScrollView, can_focus=True):
    """Rows by their keys, of which only some have their `info`. The cursor stays with its key."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
        Binding("pageup", "turn(-1)", show=False),
        Binding("pagedown", "turn(1)", show=False),
        Binding("home", "move(-1_000_000_000)", show=False),
        Binding("end", "move(1_000_000_000)", show=False),
    ]

    class Moved(Message):
        """Other rows may be in sight, or under the cursor."""

    def __init__(self, columns: Columns, id: str) -> None:
        super().__init__(id=id)
        self._columns = columns
        self._keys: Sequence[str] = ()
        self._infos: Mapping[str, Info] = {}
        self._cursor = 0
        self._lines: dict[str, str] | None = None  # of the rows in sight; "" is the heading's key

    @property
    def chosen(self) -> str | None:
        return self._keys[self._cursor] if self._keys else None

    @property
    def in_sight(self) -> Sequence[str]:
        first = self.scroll_offset.y
        return self._keys[first : first + self._rows]

    @property
    def _rows(self) -> int:
        return max(1, self.size.height - 1)

    def show(self, title: str, keys: Sequence[str], infos: Mapping[str, Info]) -> None:
        if self.border_title != title:
            self.border_title = title
        chosen, before = self.chosen, self._cursor
        self._keys, self._infos = keys, infos
        self.virtual_size = Size(0, len(keys) + 1)
        self.styles.max_height = len(keys) + 3  # what it does not need goes to the other tables
        # Left at the top it stays there, so that the head of a moving queue remains in sight.
        stays = before and chosen in keys
        self._cursor = keys.index(chosen) if stays else min(before, max(0, len(keys) - 1))
        if self._cursor != before:
            self._follow_cursor()
        self._redraw()

    def action_move(self, rows: int) -> None:
        self._cursor = max(0, min(self._cursor + rows, len(self._keys) - 1))
        self._follow_cursor()
        self._on_move()

    def action_turn(self, pages: int) -> None:
        self.action_move(pages * self._rows)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y:
            self.action_move(self.scroll_offset.y + offset.y - 1 - self._cursor)

    def on_resize(self) -> None:
        self._on_move()

    def on_focus(self) -> None:
        self._on_move()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._on_move()

    def render_line(self, y: int) -> Strip:
        row = self.scroll_offset.y + y - 1
        if y and row >= len(self._keys):
            return Strip.blank(self.size.width, self.rich_style)
        self._lines = self._lines or self._lay_out()
        key = self._keys[row] if y else ""
        style = _LOOKS.get(self._infos.get(key, {}).get("state", "")) if y else _HEADING
        if y and row == self._cursor and self.has_focus:
            style = _CURSOR
        return _strip(self._lines.get(key, ""), self.rich_style + style, 0, self.size.width)

    def _lay_out(self) -> dict[str, str]:
        rows = {"": list(self._columns)} | {key: self._cells(key) for key in self.in_sight}
        names, *others, _ = (max(map(cell_len, it)) for it in zip(*rows.values(), strict=True))
        most = max(LEAST_CUT, self.size.width // CELLS_ACROSS)
        widths = [names, *(min(width, most) for width in others)]
        return {key: "  ".join([*map(_fitted, row, widths), row[-1]]) for key, row in rows.items()}

    def _cells(self, key: str) -> list[str]:
        if not (info := self._infos.get(key)):
            return [key] + [""] * (len(self._columns) - 1)
        return [printable(cell(info)[:MAX_LINE_CHARS]) for cell in self._columns.values()]

    def _follow_cursor(self) -> None:
        top = max(min(self.scroll_offset.y, self._cursor), self._cursor - self._rows + 1)
        self.scroll_to(y=top, animate=False, immediate=True)

    def _on_move(self) -> None:
        self._redraw()
        self.post_message(self.Moved())

    def _redraw(self) -> None:
        self._lines = None
        self.refresh()


class Pager(ScrollView, can_focus=True):
    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._at_end = False

    def show(self, text: str, at_end: bool) -> None:
        # Of a line that is drawn again and again, as a progress bar is, the last drawing counts.
        lines = (it.rstrip("\r").rpartition("\r")[2] for it in text.removesuffix("\n").split("\n"))
        self._lines = [printable(line[:MAX_LINE_CHARS].expandtabs()) for line in lines]
        self.virtual_size = Size(max(map(cell_len, self._lines)), len(self._lines))
        self._at_end = at_end
        self.refresh()
        self.call_after_refresh(self._follow_end)

    def _follow_end(self) -> None:
        """Only now is the end known, and meanwhile another file may have been shown."""
        if self._at_end:
            self.scroll_end(animate=False, x_axis=False, immediate=True)

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        text = self._lines[top + y] if top + y < len(self._lines) else ""
        return _strip(text, self.rich_style, left, self.size.width)


def _strip(text: str, style: Style, left: int, width: int) -> Strip:
    return Strip([Segment(text, style)]).crop_extend(left, left + width, style)


def _fitted(text: str, width: int) -> str:
    is_long = cell_len(text) > width
    return set_cell_size(text, width - is_long) + "…" * is_long
