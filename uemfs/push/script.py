"""A script's pipelines, and the plain shell script that is left around them."""

import codecs
import os
import re
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from uemfs.push.plan import FAN_IN, FAN_OUT, HASH, MAX_WIDTH, PIPE, Stage
from uemfs.push.shell import Outline, ScriptError, ShellPiece

MAX_SCRIPT_BYTES = 64 << 10

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_OTHER_SHELL = re.compile(r"#!.*?\b(t?csh|fish|m?ksh|zsh|python[\d.]*|perl)\b")
_SHELL_OPTIONS = re.compile(r"\A#!.*?\b(?:ba|da)?sh((?: +-[aefuvx]*(?:o +\w+|[aefuvx]))+) *$", re.M)
_PIPE_ALL = "|&"


class Pipeline(NamedTuple):
    start: int
    end: int
    stages: list[tuple[ShellPiece | None, ShellPiece | None]]  # each one's operator and command


def decoded(data: bytes) -> str:
    """A script as an editor saved it."""
    if len(data) > MAX_SCRIPT_BYTES:
        raise ValueError(f"a script may have {MAX_SCRIPT_BYTES >> 10} KiB at most")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise ValueError("it has a NUL byte, so it is no script; save it as UTF-8 text")
    return re.sub(r"\r\n?", "\n", text)


class Script:
    """Raises ScriptError. Text without any pipe counts as a pipeline of one stage."""

    def __init__(self, text: str) -> None:
        self.text = text = _SHELL_OPTIONS.sub(r"set\1", text)
        if shell := _OTHER_SHELL.match(text):
            raise ScriptError(1, f"a script is run by bash, not {shell[1]}; write it for that")
        self._outline = outline = Outline(text)
        self.pipelines: list[Pipeline] = []
        for pieces in outline.lists:
            self._find_pipelines(pieces, is_outermost=pieces is outline.lists[-1])
        self.pipelines.sort(key=lambda pipeline: pipeline.start)
        pieces = [it for it in outline.lists[-1] if not self._is_newline(it)]
        if not pieces:
            raise ScriptError(1, "there is no command")
        self._functions = [it for it in pieces if it.kind == "function" and not self._within(it)]
        if not self.pipelines:
            whole = ShellPiece("command", pieces[0].start, pieces[-1].end)
            self.pipelines = [Pipeline(whole.start, whole.end, [(None, whole)])]
        first = self.pipelines[0]
        self.is_one_pipeline = all(
            first.start <= it.start and it.end <= first.end
            for it in pieces
            if it not in self._functions and self._text(it) != ";"
        )

    def stages(self, pipeline: Pipeline) -> list[Stage]:
        """A width that is a variable is taken from our environment."""
        operators = [self._text(operator) if operator else PIPE for operator, _ in pipeline.stages]
        return [
            Stage(
                before.partition("[")[0].strip(" \t&"),
                self._width(operator) if operator else 0,
                self._source(command, " 2>&1" * (after == _PIPE_ALL)) if command else "cat",
                self._outline.line_of(command.start if command else pipeline.start),
            )
            for (operator, command), (before, after) in zip(
                pipeline.stages, pairwise([*operators, ""]), strict=True
            )
        ]

    def functions(self, pipeline: Pipeline) -> str:
        """The definitions that come before it."""
        return "".join(f"{self._source(it)}\n" for it in self._functions if it.end < pipeline.start)

    def around(self, call: Callable[[int], str]) -> str:
        """The script with `call(N)` for its Nth pipeline, and all else on the line where it was."""
        edits = []
        for number, pipeline in enumerate(self.pipelines, 1):
            edits.append((pipeline.start, pipeline.end, call(number), " \\\n"))
            edits += [(start, end, "", "\n") for start, end in self._documents(pipeline)]
        text = self.text
        for start, end, new, newline in sorted(edits, reverse=True):
            text = text[:start] + new + newline * text.count("\n", start, end) + text[end:]
        return text

    def _find_pipelines(self, pieces: list[ShellPiece], is_outermost: bool) -> None:
        """Inside brackets, only a fan-out makes a pipeline ours."""
        pieces = self._bracketed(list(self._continued(pieces)))
        for is_gap, group in groupby(pieces, lambda it: it.kind in ("break", "boundary")):
            run = list(group)
            operators = [self._text(it) for it in run if it.kind == "operator"]
            if not is_gap and any(is_outermost or "<" in operator for operator in operators):
                self._add(run)

    def _continued(self, pieces: list[ShellPiece]) -> Iterator[ShellPiece]:
        """A line may end before or after an operator."""
        runs = [list(group) for _, group in groupby(pieces, self._is_newline)]
        for index, run in enumerate(runs):
            before, after = runs[index - 1][-1], runs[(index + 1) % len(runs)][0]
            is_open = before.kind == "operator" or self._text(before) in ("&&", "||")
            is_inside = self._is_newline(run[0]) and 0 < index < len(runs) - 1
            if not (is_inside and (is_open or after.kind == "operator")):
                yield from run

    def _bracketed(self, pieces: list[ShellPiece]) -> list[ShellPiece]:
        """A list between a fan-out and its fan-in, as in `|< grep x || true >|`, is one stage."""
        result: list[ShellPiece] = []
        opened = None
        for piece in pieces:
            text = self._text(piece) if piece.kind == "operator" else ""
            if opened and text.startswith(FAN_IN):
                inner = result[opened:]
                if any(it.kind == "break" for it in inner):
                    result[opened:] = [ShellPiece("command", inner[0].start, inner[-1].end)]
            result.append(piece)
            if text.startswith((FAN_OUT, HASH)):
                opened = len(result)
            elif text == FAN_IN or piece.kind == "boundary":
                opened = None
        return result

    def _add(self, run: list[ShellPiece]) -> None:
        pipeline, rest = Pipeline(run[0].start, run[-1].end, []), list(run)
        if inner := self._within(pipeline):
            fault = "a stage cannot hold a fan-out of its own; take it out of the brackets"
            raise self._outline.fault(inner[0].start, fault)
        if rest[0].kind == "operator":
            if "<" not in self._text(rest[0]):
                raise self._outline.fault(run[0].start, f"no command before `{self._text(run[0])}`")
            pipeline.stages.append((None, None))
        while rest:
            operator = rest.pop(0) if rest[0].kind == "operator" else None
            command = rest.pop(0) if rest and rest[0].kind != "operator" else None
            if operator and not command and (rest or self._text(operator) != FAN_IN):
                fault = f"no command after `{self._text(operator)}`"
                raise self._outline.fault(operator.start, fault)
            if operator and not _VARIABLE.search(self._text(operator)):
                self._width(operator)
            pipeline.stages.append((operator, command))
        self.pipelines.append(pipeline)

    def _width(self, operator: ShellPiece) -> int:
        text = self._text(operator)
        _, bracket, written = text.partition("[")
        if bracket and not written.endswith("]"):
            raise self._outline.fault(operator.start, f"`{text}` has no `]`")
        count = _VARIABLE.sub(lambda it: os.environ.get(it[1] or it[2], ""), written[:-1]).strip()
        if bracket and not (re.fullmatch("[0-9]{1,9}", count) and 1 <= int(count) <= MAX_WIDTH):
            value = f" (it is {count!r} here)" if "$" in written else ""
            fault = f"`{text}`{value}: a stage may have from 1 to {MAX_WIDTH} members"
            raise self._outline.fault(operator.start, fault)
        return int(count or 0)

    def _within(self, span: ShellPiece | Pipeline) -> list[Pipeline]:
        return [it for it in self.pipelines if span.start <= it.start < span.end]

    def _documents(self, span: ShellPiece | Pipeline) -> list[tuple[int, int]]:
        """The here-documents that it asks for, and that begin after it."""
        return [
            (it.start, it.end)
            for it in self._outline.documents
            if span.start <= it.operator < span.end <= it.start
        ]

    def _source(self, piece: ShellPiece, redirection: str = "") -> str:
        text = self._text(piece) + redirection
        documents = "".join(self.text[start:end] for start, end in self._documents(piece))
        return f"{text}\n{documents}" if documents else text

    def _is_newline(self, piece: ShellPiece) -> bool:
        return self.text[piece.start] == "\n"

    def _text(self, piece: ShellPiece) -> str:
        return self.text[piece.start : piece.end]
