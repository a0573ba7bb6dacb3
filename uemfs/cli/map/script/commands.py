"""What a command does with its words: which are scripts, arithmetic or the names of variables."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from uemfs.cli.map.placeholders import SYMBOL
from uemfs.cli.map.script.bindings import EXPANDED_AGAIN, READ_AS_CODE, Bindings

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?\+?=", re.ASCII | re.DOTALL)

_SHELLS = frozenset(["sh", "ash", "bash", "dash", "ksh", "mksh", "rbash", "zsh"])
_SHELL_VARIABLE = re.compile(r'"?\$\{?(?:BASH|SHELL)\}?"?')
_RUN_NOTHING = frozenset(
    ["[", "[[", "echo", "egrep", "fgrep", "for", "grep", "printf", "set", "test", "type", "which"]
)
_WRAPPERS = frozenset(
    """chrt env exec flock ionice nice nohup numactl setsid sshpass stdbuf sudo taskset time timeout
    xargs""".split()  # noqa: SIM905
)
_DECLARATIONS = frozenset(["declare", "export", "local", "readonly", "typeset"])
_COMPARISONS = frozenset(["-eq", "-ne", "-lt", "-le", "-gt", "-ge"])
_ELEMENT = re.compile(r"([A-Za-z_]\w*)\[.*\]", re.ASCII | re.DOTALL)
_SETS_NUMBER = re.compile(r"""\w+\+?=(["']?)(?:-?\d*|\$\(\([^()]*\)\))\1""")
# Builtins whose operands are names, each with the letters of its options that take other text.
_NAME_TAKERS = {"read": "dinNptu", "mapfile": "dnOsuc", "readarray": "dnOsuc", "unset": ""}
_NAME_OPTIONS = {"printf": "-v", "wait": "-p", "test": "-v", "[": "-v", "[[": "-v"}
_COMMAND_OPTION = re.compile(r"-[A-Za-z]*c|--command")
_SSH_VALUED = "BbcDEeFIiJLlmOoPpQRSWw"


@dataclass
class ShellWord:
    text: str = ""  # as the shell is to get it
    value: str = ""  # without its quotes, and with a private character for each expansion


def shell_operands(words: Sequence[ShellWord]) -> tuple[int | None, bool]:
    """For a command that starts a shell: where its script is, and whether it reads one instead."""
    if words and words[0].value in _RUN_NOTHING:
        return None, False
    for start, word in enumerate(words):
        if os.path.basename(word.value) in _SHELLS or _SHELL_VARIABLE.fullmatch(word.text):
            letters, at = "", start + 1
            while at < len(words) and (option := words[at].value).startswith(("-", "+")):
                is_long = option.startswith("--")
                letters += "" if is_long else option
                takes_one = option in ("--rcfile", "--init-file")
                at += 1 + (takes_one if is_long else option.lower().count("o"))
            if "c" in letters and at < len(words):
                return at, False
            if "s" in letters or at >= len(words) or words[at].value == "/dev/stdin":
                return None, True
    return None, False


def assign(bindings: Bindings, word: ShellWord) -> None:
    assignment = ASSIGNMENT.match(word.value)
    assert assignment
    if assignment[1] in bindings.integer_names:
        word.text = bindings.integer(word.text)
    elif not _SETS_NUMBER.fullmatch(word.text):
        bindings.note_assigned(assignment[1], word.value + word.text * ("(" not in word.text))
    word.text = bindings.joined(word.text)


def bind_operands(bindings: Bindings, words: Sequence[ShellWord]) -> None:
    """Close or guard the references that the command takes for more than text."""
    name, operands = words[0].value, words[1:]
    if name == "let":
        for word in operands:
            word.text = bindings.integer(word.text)
    elif name in _DECLARATIONS:
        _declare(bindings, operands)
    elif name in _NAME_TAKERS:
        for word in _operands(operands, _NAME_TAKERS[name]):
            _name_variable(bindings, word, is_set=name != "unset")
    elif name in ("for", "select", "getopts"):
        for word in operands[name == "getopts" :][:1]:
            _name_variable(bindings, word, is_set=True)
            for source in operands[2:]:
                bindings.note_assigned(word.value, source.value)
    elif name == "compgen":
        bindings.guard(" ".join(it.text for it in operands), EXPANDED_AGAIN)
    else:  # as for `env`
        assignments = filter(None, (ASSIGNMENT.match(word.value) for word in operands))
        bindings.unknown_names.update(it[1] for it in assignments)
    for word, following in pairwise(operands):
        if word.value == _NAME_OPTIONS.get(name):
            _name_variable(bindings, following, is_set=name == "printf")
        elif name == "[[" and word.value in _COMPARISONS:
            following.text = bindings.integer(following.text)
        elif name == "[[" and following.value in _COMPARISONS:
            word.text = bindings.integer(word.text)
    for word in _for_unknown_shell(words):
        bindings.guard(word.value + word.text, READ_AS_CODE)


def _declare(bindings: Bindings, words: Sequence[ShellWord]) -> None:
    letters = "".join(word.value for word in words if word.value.startswith("-"))
    for word in _operands(words, ""):
        assignment = ASSIGNMENT.match(word.value)
        name = assignment[1] if assignment else word.value
        if "i" in letters:
            bindings.integer_names.add(name)
            bindings.note_evaluated(name)  # a function above may assign to it
        if "A" in letters:
            bindings.associative_names.add(name)
        if "a" in letters.lower():
            bindings.array_names.add(name)
        if not assignment or "n" in letters or name in bindings.array_names:
            bindings.guard(word.text, EXPANDED_AGAIN)
            if "n" in letters or (not assignment and "$" in word.text):
                bindings.note_evaluated(word.text)
        if assignment and assignment[2]:
            _name_variable(bindings, word, is_set=True)
        if assignment:
            assign(bindings, word)


def _name_variable(bindings: Bindings, word: ShellWord, is_set: bool) -> None:
    element = _ELEMENT.match(word.value)
    array = element[1] if element and element.end() == len(word.value) else ""
    if array and array not in bindings.associative_names:
        word.text = bindings.integer(word.text)
    elif not word.value.isidentifier():
        bindings.guard(word.text, EXPANDED_AGAIN)
        bindings.note_evaluated(word.text)
    if is_set:
        bindings.unknown_names.add(name := element[1] if element else word.value)
        bindings.note_evaluated(name * (name in bindings.integer_names))


def _for_unknown_shell(words: Sequence[ShellWord]) -> Sequence[ShellWord]:
    """The words that a login shell will read, which need not be one of ours."""
    is_wrapped = os.path.basename(words[0].value) in _WRAPPERS
    for start, first in enumerate(words if is_wrapped else words[:1], 1):
        name, rest = os.path.basename(first.value), words[start:]
        if name in ("ssh", "watch"):
            command = _operands(rest, _SSH_VALUED if name == "ssh" else "nq")[name == "ssh" :]
            return _unless_whole_command(command)
        if name in ("su", "runuser", "sg", "flock", "script") and (
            found := [it for flag, it in pairwise(rest) if _COMMAND_OPTION.fullmatch(flag.value)]
        ):
            return found
    return []


def guard_printed(bindings: Bindings, words: Sequence[ShellWord]) -> None:
    """For a command whose output a shell will run."""
    if words and words[0].value == "echo":
        for word in _unless_whole_command(_operands(words[1:], "")):
            bindings.guard(word.value + word.text, READ_AS_CODE)


def _unless_whole_command(words: Sequence[ShellWord]) -> Sequence[ShellWord]:
    """An input that stands for the command itself is meant to be code."""
    return [] if words and SYMBOL.fullmatch(words[0].value) else words


def _operands(words: Sequence[ShellWord], valued: str) -> Sequence[ShellWord]:
    at = 0
    while at < len(words) and (option := words[at].value).startswith("-"):
        at += 1 + (option[-1] in valued and not any(it in valued for it in option[1:-1]))
    return words[at:]
