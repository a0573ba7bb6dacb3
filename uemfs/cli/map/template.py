"""Turning inputs into the lines of a task list. No shell ever reads an input as code."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from uemfs.cli.map.inputs import COLUMN_END, column_splitter
from uemfs.cli.map.placeholders import SYMBOL, Placeholders
from uemfs.cli.map.script.bindings import Bindings, quoted
from uemfs.cli.map.script.commands import ASSIGNMENT, ShellWord, bind_operands, shell_operands
from uemfs.cli.map.script.scanner import rewrite
from uemfs.cli.parser import Misuse
from uemfs.model import tasklist
from uemfs.model.tasklist import MAX_COMMAND_BYTES
from uemfs.node.shepherd.engine.shell import Shell
from uemfs.node.shepherd.engine.words import SHELL_WORDS

_SHELL_SYNTAX = re.compile(rb"[\s|&;<>$`]|^\(")
_MAY_BE_MISREAD = re.compile(rb"[\n\r#]|[\\|&]\s*\Z")
_NEWLINE = b"""'"${IFS#??}"'"""  # a task is one line; a shell's IFS is space, tab and newline
_SHOWN_BYTES = 200


class Task(NamedTuple):
    line: bytes
    inputs: list[bytes]


class Template:
    """`sources` is how many `:::` there are. Raises Misuse."""

    def __init__(
        self,
        command: Sequence[bytes],
        batch: int,
        *,
        colsep: bytes | None = None,
        sources: int = 0,
        environment: Mapping[bytes, bytes] = os.environb,
    ) -> None:
        if colsep is not None and not command:
            raise Misuse("--colsep needs a COMMAND to give the columns to")
        if batch > 1 and (colsep is not None or sources > 1):
            raise Misuse("--batch cannot be combined with columns; drop it")
        self._batch = batch
        self._split = None if colsep is None else column_splitter(colsep)
        self._waiting: list[bytes] = []
        self._functions = Shell(dict(environment)).functions
        self._placeholders = Placeholders(colsep is not None or (sources > 0 and batch == 1))
        self._words = words = [self._placeholders.parse(word) for word in command]
        self._scripts: dict[int, tuple[Bindings, bytes]] = {}
        if not command:
            return
        is_script = len(command) == 1 and bool(_SHELL_SYNTAX.search(command[0]))
        if not self._placeholders:
            last = self._placeholders.parse(b"{}")
            words[-1:] = [f"{words[-1].rstrip()} {last}"] if is_script else [words[-1], last]
        counts = any(it.counter for it in self._placeholders.values())
        self._needs_shell = is_script or counts or self._is_the_shells(command[0], environment)
        self._source = words[0] if is_script else _as_script(words)
        self._script_at = shell_operands([ShellWord(it, it) for it in words])[0]
        self._script(min(batch, 2))  # so that a misplaced placeholder is refused at once

    def tasks(self, inputs: list[bytes], last: bool = False) -> list[Task]:
        """The tasks that these inputs complete."""
        if not self._words:
            commands = (it for it in inputs if b"\n" in it or it.lstrip()[:1] not in b"#")
            return [Task(_one_line(text), [text]) for text in commands]
        if self._split:
            inputs = [it for it in inputs if not self._is_blank_row(it)]
        waiting, size = self._waiting + inputs, self._batch
        end = len(waiting) if last else len(waiting) - len(waiting) % size
        self._waiting = waiting[end:]
        return [task for at in range(0, end, size) for task in self._fit(waiting[at : at + size])]

    def _is_the_shells(self, name: bytes, environment: Mapping[bytes, bytes]) -> bool:
        """Whether a command's first word names no program."""
        if name in self._functions or ASSIGNMENT.match(name.decode("latin-1")):
            return True
        path = os.fsdecode(environment.get(b"PATH", b""))
        return name in SHELL_WORDS and not shutil.which(name.decode(), path=path)

    def _fit(self, inputs: list[bytes]) -> list[Task]:
        half = len(inputs) // 2
        try:
            line = self._line(self._columns(inputs[0]) if self._batch == 1 else inputs)
            if len(line) <= MAX_COMMAND_BYTES or not half:
                return [Task(line, inputs)]
        except (ValueError, Misuse) as error:
            if not half:
                return [Task(_failing(inputs[0], error), inputs)]
        return self._fit(inputs[:half]) + self._fit(inputs[half:])

    def _is_blank_row(self, text: bytes) -> bool:
        try:
            return not any(self._columns(text))
        except ValueError:
            return False  # its task will say why

    def _columns(self, text: bytes) -> list[bytes]:
        parts = text.split(COLUMN_END)
        return [it for part in parts for it in self._split(part)] if self._split else parts

    def _line(self, texts: list[bytes]) -> bytes:
        bindings, script = self._script(len(texts))
        setup, script = bindings.fill(script, texts)
        if self._needs_shell:
            return setup.replace(b"\n", _NEWLINE) + script
        words: list[bytes] = []
        for position, word in enumerate(self._words):
            words += [setup + script] if position == self._script_at else self._filled(word, texts)
        # Without `exec`, a function that the node's BASH_ENV defines is found too.
        is_program = words[0] in SHELL_WORDS or b"=" in words[0] or not self._words[0].isascii()
        return b"exec " * bool(is_program) + b" ".join(map(quoted, words)).replace(b"\n", _NEWLINE)

    def _filled(self, word: str, texts: list[bytes]) -> list[bytes]:
        placeholders = self._placeholders
        if word.isascii():
            return [word.encode()]
        if (alone := placeholders.get(word)) and len(texts) == 1:
            return [alone.value(texts, 0)]
        pieces = SYMBOL.split(word)
        is_for_each = any(placeholders[it].is_for_each for it in pieces[1::2])
        return [
            b"".join(
                placeholders[it].value(texts, index) if it in placeholders else it.encode("latin-1")
                for it in pieces
            )
            for index in range(len(texts) if is_for_each else 1)
        ]

    def _script(self, count: int) -> tuple[Bindings, bytes]:
        """For tasks of `count` texts: the shell line, or else the script of `sh -c`, if any."""
        if count not in self._scripts:
            bindings = Bindings(self._placeholders, count)
            for body in _called(self._functions, self._source):
                rewrite(body, bindings)  # for what it does with its arguments
            if self._needs_shell:
                script = _one_line(rewrite(self._source, bindings).encode("latin-1"))
            else:
                bind_operands(bindings, [ShellWord(it, it) for it in self._words])
                inner = "" if self._script_at is None else self._words[self._script_at]
                script = rewrite(inner, bindings).encode("latin-1")
            self._scripts[count] = bindings, script
        return self._scripts[count]


def _called(functions: Mapping[bytes, bytes], script: str) -> list[str]:
    """The definitions of the exported functions that the script may call."""
    left = {name.decode("latin-1"): body.decode("latin-1") for name, body in functions.items()}
    texts = [script]
    for text in texts:
        texts += (left.pop(it) for it in re.findall(r"[^\s;&|()<>`'\"]+", text) if it in left)
    return texts[1:]


def _as_script(words: list[str]) -> str:
    def as_word(word: str) -> str:
        start = found[0] if (found := re.match(r"\w+=", word, re.ASCII)) else ""
        rest = word.removeprefix(start)
        is_plain = re.fullmatch(r"[\w./-]+", rest, re.ASCII)
        return word if is_plain else "{}'{}'".format(start, rest.replace("'", "'\\''"))

    return " ".join(map(as_word, words))


def _one_line(script: bytes) -> bytes:
    """The same script, in a form that a task list takes for one whole command."""
    if _MAY_BE_MISREAD.search(script):
        line = script + b"\n"
        is_whole = tasklist.whole_size(line) and tasklist.commands_in(line) == [script]
        if not is_whole or b"\r" in script or script.rstrip().endswith(b"\\"):
            return b"eval " + quoted(script).replace(b"\n", _NEWLINE)
    return script


def _failing(text: bytes, error: Exception) -> bytes:
    """The task for an input that the command cannot take."""
    shown = os.fsdecode(text[:_SHOWN_BYTES].replace(COLUMN_END, b" "))
    cause = f"does not fit: {error}" if isinstance(error, Misuse) else error
    message = f"uem map: the input {shown!r} {cause}".encode(errors="backslashreplace")
    return b"printf '%%s\\n' %s >&2; exit 2" % quoted(message)
