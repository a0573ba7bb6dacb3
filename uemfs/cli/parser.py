"""Declaring a command. Its parsing, its help and its completion all come from that.

It does without argparse, which would add 3 ms to `uem run`, and takes neither a value that starts
with a dash nor options among the operands.
"""

from __future__ import annotations

from types import SimpleNamespace

from uemfs.cli.streams import complain, show

TYPE_CHECKING = False  # spares `uem run` the import of typing
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Sequence
    from typing import Any, NoReturn

Options = SimpleNamespace

MISUSED = 2  # the exit status

_HELP_COLUMNS = 88


class Misuse(Exception):
    """The command line makes no sense."""


class _HelpAsked(Misuse):
    """Only a command line gets help. In other text, such as a script's, the option is an error."""


class Option:
    """`usage` is like "-f, --follow" or "--on TERMS". A `default` that is text is converted too.

    `convert` raises ValueError with a message. A value must be one of `choices`, in any letter
    case; `hints` only gives values to complete. The last value counts, unless there is a
    `separator` to join them, or the option `repeats` and so gives a list.
    """

    def __init__(
        self,
        usage: str,
        meaning: str,
        convert: Callable[[str], object] = str,
        *,
        choices: Collection[str] = (),
        hints: Callable[[], Iterable[str]] = tuple,
        separator: str = "",
        required: bool = False,
        repeats: bool = False,
        default: object = None,
    ) -> None:
        words = usage.replace(", ", " ").split()
        self.spellings = [word for word in words if word.startswith("-")]
        self.placeholder = " ".join(words[len(self.spellings) :])
        self.name = self.spellings[-1]
        self.key = self.name.removeprefix("--").replace("-", "_")
        self.usage, self.meaning, self.required = usage, meaning, required
        self.choices, self.hints, self._convert = choices, hints, convert
        self._separator, self._repeats, self._default = separator, repeats, default

    def initial(self) -> object:
        if not self.placeholder:
            return False
        if self._separator:
            return ""
        return self._converted(self._default) if isinstance(self._default, str) else self._default

    def updated(self, earlier: Any, text: str) -> object:
        """Its value once it has been given again, with that text."""
        if not self.placeholder:
            return True
        if self._separator:
            return earlier + self._separator + text if earlier else text
        value = self._converted(text)
        return [*(earlier or ()), value] if self._repeats else value

    def _converted(self, text: str) -> object:
        try:
            return one_of(self.name, text, self.choices) if self.choices else self._convert(text)
        except ValueError as error:
            raise Misuse(f"{self.name}: {error}") from None


HELP = Option("-h, --help", "print this")


class UemCommand:
    """A decorator for a function that takes the options and then the operands, and returns the
    exit status or minus the signal to die by. The result takes the command line's words.

    `usage` is like "wait ID...". After the `verbatim_from`th operand nothing counts as an option.
    `rewrite` turns other programs' forms of options into ours. With `subcommands`, which has
    their summaries, the first operand is one of those, and `load` gives its UemCommand.
    """

    def __init__(
        self,
        usage: str,
        about: str,
        options: Sequence[Option],
        example: str,
        *,
        verbatim_from: int | None = None,
        rewrite: Callable[[list[str]], list[str]] = list,
        operand_help: dict[str, str] | None = None,
        subcommands: dict[str, str] | None = None,
        load: Callable[[str], UemCommand] | None = None,
    ) -> None:
        words = usage.split()
        self.name = " ".join(["uem", *filter(str.islower, words)])
        self.operands = [word for word in words if not word.islower()]
        self.options = [*options, HELP]
        self.by_spelling = {it: option for option in self.options for it in option.spellings}
        self.about, self.subcommands, self.load = about, subcommands or {}, load
        self._example, self._operand_help = example, operand_help or {}
        self._verbatim_from = 1 if subcommands else verbatim_from
        self._rewrite = rewrite

    def does(self, function: Callable[..., int]) -> UemCommand:
        self._function = function
        return self

    def __call__(self, words: list[str]) -> int:
        try:
            options, operands = self.parse(words)
            return self._function(options, *operands)
        except _HelpAsked:
            show(self.help())
            return 0
        except Misuse as misuse:
            complain(self.name, f"{misuse}; see `{self.name} --help`")
            return MISUSED

    def parse(self, words: list[str], earlier: Options | None = None) -> tuple[Options, list[str]]:
        """The options, on top of `earlier` ones, and the operands. Raises Misuse."""
        given, operands = self.split(self._rewrite(words))
        if any(name == HELP.name for name, _ in given):
            raise _HelpAsked("--help works only on the command line")
        values = {option.key: option.initial() for option in self.options}
        values |= vars(earlier) if earlier else {}
        for name, text in given:
            option = self.by_spelling.get(name) or self._refuse_option(name)
            values[option.key] = option.updated(values[option.key], text)
        self._check_count(operands)
        for option in self.options:
            if option.required and not values[option.key]:
                raise Misuse(f"{option.spellings[0]} {option.placeholder} is missing")
        return Options(**values), operands

    def split(self, words: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
        """Each option's name and value, even if there is no such option; and the operands."""
        given: list[tuple[str, str]] = []
        operands: list[str] = []
        rest = iter(words)
        while len(operands) != self._verbatim_from and (word := next(rest, "--")) != "--":
            if not word.startswith("-") or word == "-":
                operands.append(word)
                continue
            for spelling, equals, value in self._options_in(word):
                option = self.by_spelling.get(spelling)
                if option and not option.placeholder and equals:
                    raise Misuse(f"{spelling} takes no value")
                wanted = option.placeholder if option and not equals else ""
                if wanted and (value := next(rest, "--")).startswith("--"):
                    raise Misuse(f"{spelling} needs a value: {wanted}")
                given.append((option.name if option else spelling, value))
        return given, [*operands, *rest]

    def _options_in(self, word: str) -> list[tuple[str, str, str]]:
        """The spelling, "=" if a value is attached, and that value. -0kj8 has three options."""
        found: list[tuple[str, str, str]] = []
        for at in range(1, len(word)):
            spelling, rest = f"-{word[at]}", word[at + 1 :]
            if not (option := self.by_spelling.get(spelling)):
                break
            if option.placeholder or rest[:1] in ("", "="):
                return [*found, (spelling, "=" * bool(rest), rest.removeprefix("="))]
            found.append((spelling, "", ""))
        return [word.partition("=")]

    def help(self) -> str:
        from textwrap import TextWrapper

        def filled(text: str, lead: str = "") -> str:
            wrapper = TextWrapper(_HELP_COLUMNS, lead, " " * len(lead), break_on_hyphens=False)
            return wrapper.fill(text)

        usage = " ".join(["usage:", self.name, "[OPTION...]", *self.operands])
        parts = [usage, "\n".join(map(filled, self.about.split("\n")))]
        for title, entries in (
            ("commands", self.subcommands),
            ("operands", self._operand_help),
            ("options", {option.usage: option.meaning for option in self.options}),
        ):
            if entries:
                width = max(map(len, entries))
                lines = (filled(text, f"  {entry:<{width}}  ") for entry, text in entries.items())
                parts.append("\n".join([f"{title}:", *lines]))
        return "\n\n".join([*parts, "example:\n  " + self._example.replace("\n", "\n  ")])

    def _refuse_option(self, spelling: str) -> NoReturn:
        from uemfs.model.term_table import term_for

        if spelling[1:2].isalpha() and spelling[2:].isdigit():  # as in -N2
            spelling = spelling[:2]
        if "--on" in self.by_spelling and (term := term_for(spelling)):
            raise Misuse(f"there is no option {spelling} (did you mean --on {term}?)")
        raise Misuse(f"there is no option {spelling}{suggestion(spelling, self.by_spelling)}")

    def _check_count(self, operands: list[str]) -> None:
        required = [name for name in self.operands if name[0] != "[" and name[-1] != "]"]
        if len(operands) < len(required):
            raise Misuse(f"{required[len(operands)].removesuffix('...')} is missing")
        if len(operands) > len(self.operands) and "..." not in "".join(self.operands):
            raise Misuse(f"{operands[len(self.operands)]!r} is one word too many")


def whole(least: int, most: int | None = None) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= (most or int(text))):
            limit = f" to {most}" if most else ""
            raise ValueError(f"{text!r} is not a whole number from {least}{limit}")
        return int(text)

    return convert


def one_of(what: str, word: str, known: Collection[str]) -> str:
    if word.lower() not in known:
        raise Misuse(f"{what} takes {', '.join(known)}; not {word!r}{suggestion(word, known)}")
    return word.lower()


def suggestion(word: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(word.lower(), known, n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
