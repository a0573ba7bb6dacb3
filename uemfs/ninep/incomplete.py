"""The error for an answer of which only a part could be had."""

from __future__ import annotations

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from typing import Any


class Incomplete(OSError):
    """The text names what is missing, and `found` is a list of the rest."""

    def __init__(self, number: int | None, text: str | None, found: list[Any]) -> None:
        super().__init__(number, text)
        self.found = found

    def __reduce__(self) -> tuple[Any, ...]:
        return Incomplete, (self.errno, self.strerror, self.found)
