"""argparse, for the commands that need its types and lists, with the manners of `Syntax`."""

import argparse
import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from uemfs.cli.streams import complain
from uemfs.cli.syntax import MISUSED, help_text, suggestion


class Parser(argparse.ArgumentParser):
    """`prog` is like "uem down", and `operands` like "[-- COMMAND...]"."""

    def __init__(
        self, prog: str, about: str, example: str, operands: str = "", **inherited: Any
    ) -> None:
        """From Python 3.14 on, argparse hands a subcommand some of its parent's settings."""
        super().__init__(prog, **inherited)
        self._about, self._example, self._operands = about, example, operands

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Nothing unknown is let through, so that a subcommand names its own options."""
        options, unknown = super().parse_known_args(args, namespace)
        for word in unknown:
            if not word.startswith("-"):
                self.error(f"{word!r} is one word too many")
            known = [it for action in self._actions for it in action.option_strings]
            spelling = word.partition("=")[0]
            self.error(f"there is no option {spelling}{suggestion(spelling, known)}")
        return options, unknown

    def error(self, message: str) -> NoReturn:
        complain(self.prog, f"{message.removeprefix('argument ')}; see `{self.prog} --help`")
        raise SystemExit(MISUSED)

    def format_help(self) -> str:
        sections: dict[str, dict[str, str]] = {"actions": {}, "operands": {}, "options": {}}
        for action in self._actions[1:]:  # the first is --help
            meaning = (action.help or "") % vars(action)
            if isinstance(action.choices, dict):
                sections["actions"] = {name: it._about for name, it in action.choices.items()}
            elif action.option_strings:
                entry = f"{', '.join(action.option_strings)} {_placeholder(action)}"
                sections["options"][entry.rstrip()] = meaning
            elif meaning:
                sections["operands"][str(action.metavar)] = meaning
        usage = f"{self.prog} [OPTION...] {self._operands}".rstrip()
        return help_text(usage, self._about, sections, self._example) + "\n"


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} to {most}")
        return int(text)

    return parse


@contextmanager
def refusals() -> Iterator[None]:
    """A ValueError over a file or an option becomes the command's error."""
    try:
        yield
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None


def _placeholder(action: argparse.Action) -> str:
    if action.nargs == 0:
        return ""
    name = action.metavar or action.dest.upper()
    words = " ".join(name) if isinstance(name, tuple) else name
    return words + "..." * (action.nargs in ("*", "+"))
