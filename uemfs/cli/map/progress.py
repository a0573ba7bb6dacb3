"""A one-line progress bar on standard error."""

import os
import time
from datetime import timedelta

from uemfs.cli.streams import STDERR, copy

_BAR_WIDTH = 24
_TERMINAL_EVERY_S = 0.1
_FILE_EVERY_S = 5.0


def describe(ended: int, failed: int, total: int, complete: bool, elapsed_s: float) -> str:
    """`total` is final only when the input is `complete`."""
    filled = _BAR_WIDTH * ended // max(total, 1)
    rate = ended / elapsed_s if elapsed_s else 0
    parts = [f"[{'#' * filled:-<{_BAR_WIDTH}}] {ended}/{total}{'' if complete else '+'}"]
    if failed:
        parts.append(f"{failed} failed")
    if rate:
        parts.append(f"{rate:.0f}/s" if rate >= 100 else f"{rate:.3g}/s")
    if rate and complete:
        parts.append(f"{timedelta(seconds=round((total - ended) / rate))} left")
    return ", ".join(parts)


class Bar:
    """On a terminal it is redrawn in place; elsewhere each drawing is a line."""

    def __init__(self) -> None:
        self._in_place = os.isatty(STDERR)
        self._began = self._due = time.monotonic()
        self._shown = False

    def draw(self, ended: int, failed: int, total: int, complete: bool, last: bool = False) -> None:
        now = time.monotonic()
        if now < self._due and not last and (self._shown or not self._in_place):
            return
        self._due = now + (_TERMINAL_EVERY_S if self._in_place else _FILE_EVERY_S)
        text = describe(ended, failed, total, complete, now - self._began)
        if self._in_place:
            text = f"\r{text[: (os.get_terminal_size(STDERR).columns or 80) - 1]}\x1b[K"
        self._shown = self._in_place and not last
        copy([text.encode() + (b"" if self._shown else b"\n")], STDERR)

    def clear(self) -> None:
        if self._shown:
            copy([b"\r\x1b[K"], STDERR)
            self._shown = False
