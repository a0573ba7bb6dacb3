"""Options of the client commands.

argparse would add a fifth to the time that `uem run` takes, and cannot leave a command's own
options alone once its first word has passed.
"""

from uemfs.cli.streams import show

MISUSED = 2

_HELP = {"-h, --help": "print this"}
_COMMON = {"--addr ADDRESS": "the server: a socket's path or HOST:PORT"} | _HELP
_HELP_COLUMNS = 88
_SEPARATORS = {"TERMS": "/", "PATHS": ":"}  # of the options that add up when they are repeated


class Misuse(Exception):
    """The command line makes no sense."""


class Syntax:
    """One command's usage, which is both its help and its parser.

    `usage` is like "wait ID..."; `options` maps the likes of "-f, --follow" and "--on TERMS"
    to their meaning. After the `verbatim_from`th operand nothing counts as an option.
    """

    def __init__(
        self,
        usage: str,
        about: str,
        options: dict[str, str],
        example: str,
        verbatim_from: int | None = None,
    ) -> None:
        self._name, *self._operands = usage.split()
        self._about = about
        self._options = options | _COMMON
        self._example = example
        self._verbatim_from = verbatim_from

    def parse(self, arguments: list[str]) -> tuple[dict[str, str], list[str]]:
        """The options given, by long name without dashes, and the operands."""
        options: dict[str, str] = {}
        operands: list[str] = []
        rest = list(arguments)
        while rest and len(operands) != self._verbatim_from:
            word = rest.pop(0)
            if word == "--":
                break
            if word.startswith("-") and word != "-":
                self._take_option(word, rest, options)
            else:
                operands.append(word)
        operands += rest
        self._check_count(operands)
        return options, operands

    def _take_option(self, word: str, rest: list[str], options: dict[str, str]) -> None:
        if word[1].isalpha() and word[2:].isdigit():  # as in -j8
            word = f"{word[:2]}={word[2:]}"
        spelling, joined, value = word.partition("=")
        name, placeholder = self._look_up(spelling)
        if name == "help":
            show(self._help())
            raise SystemExit(0)
        if joined and not placeholder:
            raise Misuse(f"{spelling} takes no value")
        if placeholder and not joined:
            if not rest or rest[0].startswith("--"):
                raise Misuse(f"{spelling} needs a value: {placeholder}")
            value = rest.pop(0)
        if placeholder in _SEPARATORS and name in options:
            value = options[name] + _SEPARATORS[placeholder] + value
        options[name] = value

    def _look_up(self, spelling: str) -> tuple[str, str]:
        known = []
        for entry in self._options:
            words = entry.replace(",", "").split()
            placeholder = "" if words[-1].startswith("-") else words.pop()
            if spelling in words:
                return words[-1].removeprefix("--"), placeholder
            known += words
        from uemfs.model.term_table import term_for

        if "--on" in known and (term := term_for(spelling)):
            raise Misuse(f"there is no option {spelling} (did you mean --on {term}?)")
        raise Misuse(f"there is no option {spelling}{suggestion(spelling, known)}")

    def _check_count(self, operands: list[str]) -> None:
        required = [name for name in self._operands if not name.startswith("[")]
        if len(operands) < len(required):
            raise Misuse(f"{required[len(operands)].removesuffix('...')} is missing")
        if len(operands) > len(self._operands) and "..." not in "".join(self._operands):
            raise Misuse(f"{operands[len(self._operands)]!r} is one word too many")

    def _help(self) -> str:
        usage = " ".join(["uem", self._name, "[OPTION...]", *self._operands])
        return help_text(usage, self._about, {"options": self._options}, self._example)


def help_text(usage: str, about: str, sections: dict[str, dict[str, str]], example: str) -> str:
    """Every command's help. `sections` has "options", and whatever else is to be listed."""
    from textwrap import fill

    def filled(text: str, lead: str = "") -> str:
        hang = " " * len(lead)
        return fill(
            text, _HELP_COLUMNS, initial_indent=lead, subsequent_indent=hang, break_on_hyphens=False
        )

    sections = sections | {"options": sections["options"] | _HELP}
    parts = [f"usage: {usage}", "\n".join(map(filled, about.split("\n")))]
    for title, entries in sections.items():
        width = max(map(len, entries), default=0)
        lines = [filled(meaning, f"  {entry:<{width}}  ") for entry, meaning in entries.items()]
        parts += ["\n".join([f"{title}:", *lines])] * bool(lines)
    return "\n\n".join([*parts, "example:\n  " + example.replace("\n", "\n  ")])


def suggestion(word: str, known: list[str]) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(word.lower(), known, n=1)
    return f" (did you mean {nearest[0]}?)" if nearest else ""
