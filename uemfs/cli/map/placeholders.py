"""The placeholders in a command, and what each stands for.

A command is held as text with a character for each byte, and a private character, its *symbol*,
for each placeholder. So nothing that is done to the text can cut a placeholder or make one.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from uemfs.cli.parser import Misuse
from uemfs.model.placeholders import filled

SYMBOL = re.compile("([\ue000-\ue7ff])")

_PARTS: dict[str, Callable[[bytes], bytes]] = {
    "": lambda path: path,
    ".": lambda path: os.path.splitext(path)[0],
    "/": os.path.basename,
    "//": lambda path: os.path.dirname(path) or b".",
    "/.": lambda path: os.path.splitext(os.path.basename(path))[0],
}
_COUNTERS = {"{#}": "UEM_TASK", "{%}": "UEM_SLOT"}
_PART = r"(?://|/\.|/|\.)?"
_OF_PARALLEL = r"-?\d*(?:=.*?=|/?\.\.\.?|\+/|\+\.{1,3})|##|0#|0%"  # which we do not have
_ESCAPABLE = rf"\{{(?:-?\d{{1,9}}{_PART}|#|%|{_OF_PARALLEL})\}}"
_PLACEHOLDER = re.compile(rf"\{{({_ESCAPABLE})\}}|(?<!\$){_ESCAPABLE}|\{{{_PART}\}}", re.ASCII)
_KNOWN = re.compile(rf"\{{(-?[1-9]\d*)?({_PART})\}}")
_FIRST_SYMBOL = 0xE000
_MAX_KINDS = 0x800


class Placeholder(NamedTuple):
    spelling: str
    column: int = 0  # from 1, or from the end if negative; 0 for all
    part: str = ""
    counter: str = ""  # the task's variable, if it stands for that plus 1

    @property
    def is_for_each(self) -> bool:
        """Whether it has a value for each input of a batch, or each column of a row."""
        return not (self.column or self.counter)

    def value(self, texts: list[bytes], index: int) -> bytes:
        """Raises ValueError, with the end of a sentence about the input."""
        if abs(self.column) > len(texts):
            raise ValueError(f"has no column for {self.spelling}; see that --colsep fits it")
        return _PARTS[self.part](texts[self.column - (self.column > 0) if self.column else index])


class Placeholders(dict[str, Placeholder]):
    """By their symbols."""

    def __init__(self, has_columns: bool) -> None:
        super().__init__()
        self._has_columns = has_columns
        self._symbols: dict[str, str] = {}

    def parse(self, word: bytes) -> str:
        text = filled(word.decode("latin-1"), {})  # so that `%{{size}}` is what it is in a job
        return _PLACEHOLDER.sub(lambda it: it[1] or self._symbol(it[0]), text)

    def spelled(self, text: str) -> str:
        return SYMBOL.sub(lambda it: self[it[0]].spelling, text)

    def _symbol(self, spelling: str) -> str:
        if spelling not in self._symbols:
            if len(self) == _MAX_KINDS:
                raise Misuse(f"a command may have {_MAX_KINDS} different placeholders")
            symbol = self._symbols[spelling] = chr(_FIRST_SYMBOL + len(self))
            self[symbol] = self._meaning(spelling)
        return self._symbols[spelling]

    def _meaning(self, spelling: str) -> Placeholder:
        if spelling in _COUNTERS:
            return Placeholder(spelling, counter=_COUNTERS[spelling])
        shown = os.fsdecode(spelling.encode("latin-1"))
        as_text = f"if it is meant as it stands, write {{{shown}}}"
        if not (known := _KNOWN.fullmatch(spelling)):
            raise Misuse(f"{shown} is GNU parallel's, and is not filled in here; {as_text}")
        if known[1] and not self._has_columns:
            raise Misuse(f"{shown} stands for a column, so give --colsep; {as_text}")
        return Placeholder(spelling, int(known[1] or 0), known[2])
