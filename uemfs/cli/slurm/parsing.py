"""Reading options as Slurm's commands do, by a table for each command."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from uemfs.cli.parser import Misuse
from uemfs.cli.slurm.compat import state_directory
from uemfs.cli.streams import STDERR, STDOUT, complain

VERSION = "slurm 22.05.8"  # whose behaviour is followed; tools choose their options by it

Given = dict[str, str]  # by long name; a flag's value is empty

# Slurm's other spellings.
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cpu_bind": "cpu-bind", "workdir": "chdir"}
_ALIASES |= {"mem_bind": "mem-bind", "cluster": "clusters"}


class Answered(Exception):
    """An option has asked for this text, and for nothing to be done."""


class OptionTable:
    """Each text lists options like `t,time=`, `exclusive?` (its value is optional) and `H,hold`.

    `quiet` ones ask for what happens anyway, `noted` ones have no effect on what runs, and
    `refused` ones would have an effect that we cannot give. The values of those named in `lists`
    add up when they are repeated; of the others, the last counts.
    """

    def __init__(
        self,
        usage: str,
        read: str,
        *,
        quiet: str = "",
        noted: str = "",
        refused: str = "",
        lists: str = "",
    ) -> None:
        self.program, self._usage = usage.split()[0], usage
        self._arity: dict[str, str] = {}
        self._short: dict[str, str] = {}
        self._read, self._quiet = self._add(read), self._add(quiet)
        self._noted, self._refused = self._add(noted), self._add(refused)
        self._add("help usage V,version")
        self._lists = lists.split()

    def parse(self, words: Iterable[str], *, mixed: bool = False) -> tuple[Given, list[str]]:
        """The options and the operands. With `mixed`, options may follow an operand."""
        given: Given = {}
        operands, rest = [], list(words)[::-1]
        while rest and (word := rest.pop()) != "--":
            if word.startswith("--"):
                spelt, equals, value = word[2:].partition("=")
                name = self._long(spelt)
                if equals and not self._arity[name]:
                    raise Misuse(f"option '--{name}' doesn't allow an argument")
                self._take(given, name, value if equals else None, rest)
            elif word.startswith("-") and word != "-":
                for at, letter in enumerate(word[1:], 2):
                    if letter not in self._short:
                        raise Misuse(f"invalid option -- '{letter}'")
                    name = self._short[letter]
                    self._take(given, name, word[at:] or None if self._arity[name] else None, rest)
                    if self._arity[name]:
                        break
            else:
                operands.append(word)
                if not mixed:
                    break
        return given, operands + rest[::-1]

    def from_variables(self, names: Mapping[str, str]) -> Given:
        """`names` has the option for each variable."""
        given: Given = {}
        for variable, name in names.items():
            if os.environ.get(variable):
                self._take(given, name, os.environ[variable], [])
        return given

    def note_ignored(self, given: Given, *others: str) -> None:
        """Once for each option and user, and never into what a tool reads as our answer."""
        names = [*(f"--{name}" for name in given if name in self._noted), *others]
        if not names or "quiet" in given:
            return
        if os.path.sameopenfile(STDOUT, STDERR) and not os.isatty(STDERR):
            return
        marks = f"{state_directory()}/noted"
        if news := [it for it in names if not os.path.exists(f"{marks}/{it}")]:
            verb = "has" if len(news) == 1 else "have"
            complain(self.program, f"{', '.join(news)} {verb} no effect here (said only once)")
        for name in news:
            with suppress(OSError):  # then it is said again
                os.makedirs(f"{marks}/{name}")

    def _add(self, text: str) -> list[str]:
        names = []
        for word in text.split():
            letter, _, name = word.rstrip("=?").rpartition(",")
            self._arity[name] = word[-1] if word[-1] in "=?" else ""
            self._short |= {letter: name} if letter else {}
            names.append(name)
        return names

    def _long(self, spelt: str) -> str:
        if (name := _ALIASES.get(spelt, spelt)) in self._arity:
            return name
        matches = [it for it in self._arity if it.startswith(spelt)]
        if len(matches) > 1:
            raise Misuse(f"option '--{spelt}' is ambiguous: --{' --'.join(matches)}")
        if not matches:
            raise Misuse(f"unrecognized option '--{spelt}'")
        return matches[0]

    def _take(self, given: Given, name: str, value: str | None, rest: list[str]) -> None:
        if name in ("help", "usage", "version"):
            raise Answered(VERSION if name == "version" else self._help())
        if name in self._refused:
            raise unsupported(f"--{name}")
        if value is None and self._arity[name] == "=":
            if not rest:
                raise Misuse(f"option '--{name}' requires an argument")
            value = rest.pop()
        if name in self._lists and name in given:
            value = f"{given[name]},{value}"
        given.pop(name, None)  # so that the order shows which of two came last
        given[name] = value or ""

    def _help(self) -> str:
        from textwrap import fill

        letters = {name: f"-{letter}, " for letter, name in self._short.items()}

        def listed(title: str, names: list[str]) -> str:
            spelt = (f"{letters.get(it, '')}--{it}{self._arity[it]}" for it in sorted(names))
            words = "  ".join(it.replace(" ", "\0").replace("?", "[=]") for it in spelt)
            lines = fill(words, 88, break_on_hyphens=False).replace("\0", " ")
            return f"\n\n{title}:\n{lines}" if names else ""

        return (
            f"Usage: {self._usage}\nThis is uemfs's {self.program}. See docs/guide/slurm.md."
            + listed("Options, as in Slurm", self._read + self._quiet)
            + listed("Accepted, with no effect", self._noted)
            + listed("Refused", self._refused)
        )


def unsupported(what: str, remedy: str = "") -> Misuse:
    return Misuse(f"{what} is not supported by uemfs{f'; {remedy}' if remedy else ''}")


def listed(given: Given, name: str) -> list[str]:
    """The parts of an option's value, which has commas between them."""
    return [it.strip() for it in given.get(name, "").split(",") if it.strip()]
