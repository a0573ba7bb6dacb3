"""The variables that stand for a script's placeholders, and the inputs that they refuse."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple

from uemfs.cli.map.placeholders import SYMBOL, Placeholders
from uemfs.cli.parser import Misuse

# A reference `${X}` is *open* until its place is known, and X is then its symbol, shifted.
_SHIFT = 0x800
_OPEN = re.compile("[\ue800-\uefff]")
_OPEN_NUMBER = re.compile('(?<![\\w#}"])("*\\$\\{)([\ue800-\uefff])')
_DIGITS_HERE = re.compile(rb"@uem_\d+@")
_NEEDS_QUOTES = re.compile(rb"[^\w@%+=:,./-]|^$")
_INTEGER = re.compile(rb"\s*([-+]?\d{1,99})\s*")
_NAMES = re.compile(r"\$\{#\w+|\$#|\$\(\(|\$\{?[\d@*]|\$\(|[`\U000f0000-\U000fffff]|\b[A-Za-z_]\w*")
_PLAIN_REFERENCE = re.compile(r"(?<!\\)\$(?:(\w+)|\{(\w+)[^\w@])", re.ASCII)
_SET_BY_BASH = ("_", "BASH_REMATCH", "MAPFILE", "OPTARG", "REPLY")


class Hazard(NamedTuple):
    """A place where the shell would run part of some inputs."""

    pattern: re.Pattern[bytes]
    cause: str


EXPANDED_AGAIN = Hazard(
    re.compile(rb"[$`]|[<>]\("), "has `$` or the like, which bash would expand at this place"
)
READ_AS_CODE = Hazard(
    re.compile(rb"""[$`;|&<>()'"\\\n]"""), "has shell syntax, and another shell would read it"
)
_SUBSCRIPT = Hazard(
    re.compile(rb"\[.*(?:[$`]|[<>]\()", re.DOTALL),
    "has a subscript, which bash would run if it reached this script's arithmetic",
)

Form = Literal["text", "joined", "decimal", "digits", "inline"]


class Variable(NamedTuple):
    symbol: str
    form: Form
    position: int = 0


class Bindings:
    """For tasks that have `count` inputs or columns."""

    def __init__(self, placeholders: Placeholders, count: int) -> None:
        self.placeholders = placeholders
        self.integer_names = {"HISTCMD", "OPTIND", "RANDOM", "SECONDS", "SRANDOM"}
        self.array_names: set[str] = set()
        self.associative_names: set[str] = set()
        self.unknown_names = {"", *_SET_BY_BASH}  # which may come to hold an input
        self._evaluated_names: set[str] = set()
        self._held: dict[str, set[str]] = {}  # the symbols that each variable was assigned
        self._count = count
        self._depth = 0  # of shells within shells
        self._variables: dict[Variable, str] = {}
        self._hazards: set[tuple[str, Hazard]] = set()

    def reference(self, symbol: str) -> str:
        return f"${{{chr(ord(symbol) + _SHIFT)}}}"

    def inner_setup(self, depth: int) -> str:
        """What to put at the start of a script for another shell, which may lack our variables."""
        self._depth = max(self._depth, depth)
        return f"${{uem_setup_{depth}}}"

    def repeated(self, word: str) -> str:
        """Close the references of an argument, once for each input."""
        is_for_each = any(self.placeholders[it].is_for_each for it in _symbols(word))
        return " ".join(
            self._close(word, lambda symbol: Variable(symbol, "text", position))  # noqa: B023
            for position in range(self._count if is_for_each else 1)
        )

    def joined(self, text: str) -> str:
        """Close references where several inputs make one text."""
        return self._close(text, lambda it: Variable(it, "joined" if self._count > 1 else "text"))

    def single(self, text: str, form: Form = "text") -> str:
        """Close references where there is room for one input only."""
        return self._close(text, lambda symbol: self._only(symbol, form))

    def integer(self, text: str) -> str:
        """Close the references of an arithmetic expression."""
        self.note_evaluated(text)
        # Where a number begins, bash would take 010 for 8.
        text = _OPEN_NUMBER.sub(lambda it: it[1] + self.single(it[2], "decimal"), text)
        return self.single(text, "digits")

    def inline(self, symbol: str) -> str:
        """A stand-in for an integer's own digits, where the shell expands no variable."""
        if self.placeholders[symbol].counter:
            raise Misuse(f"{self.placeholders[symbol].spelling} cannot bound a {{..}}; use `seq`")
        return f"@{self._name(self._only(symbol, 'inline'))}@"

    def note_evaluated(self, text: str) -> None:
        """Bash evaluates the variables in this text as arithmetic, or as other variables' names."""
        for found in _NAMES.findall(text):
            if not found.startswith(("${#", "$#", "$((")):
                self._evaluated_names.add(found if found.isidentifier() else "")

    def guard(self, text: str, hazard: Hazard) -> None:
        self._hazards.update((it, hazard) for it in self._reaching(text))

    def note_assigned(self, name: str, text: str) -> None:
        self.unknown_names.add(name)
        self._held.setdefault(name, set()).update(self._reaching(text))

    def _reaching(self, text: str) -> set[str]:
        """The symbols in it, and those that its variables hold."""
        held = (
            self._held.get(bare or braced, ()) for bare, braced in _PLAIN_REFERENCE.findall(text)
        )
        return {*_symbols(text), *SYMBOL.findall(text)}.union(*held)

    def _check(self, texts: list[bytes]) -> None:
        """Raises ValueError, with the end of a sentence about the input."""
        hazards = self._hazards
        if not self._evaluated_names.isdisjoint(self.unknown_names):
            hazards = hazards | {(symbol, _SUBSCRIPT) for symbol in self.placeholders}
        for symbol, hazard in hazards:
            if not (placeholder := self.placeholders[symbol]).counter:
                values = (placeholder.value(texts, at) for at in range(len(texts)))
                if any(map(hazard.pattern.search, values)):
                    raise ValueError(hazard.cause)

    def fill(self, script: bytes, texts: list[bytes]) -> tuple[bytes, bytes]:
        """The command that sets the variables, and the script. Raises ValueError as `_check`."""
        if self._hazards or self._evaluated_names:
            self._check(texts)
        if not (self._variables or self._depth):
            return b"", script
        own, digits = b"", {}
        for variable, name in self._variables.items():
            if variable.form == "inline":
                digits[f"@{name}@".encode()] = self._value(variable, texts)
            else:
                own += b" %s=%s" % (name.encode(), self._value(variable, texts))
        if digits:
            script = _DIGITS_HERE.sub(lambda it: digits.get(it[0], it[0]), script)
        setup = own = b"export%s; " % own if own else b""
        for depth in range(self._depth, 0, -1):
            setup = b"%sexport uem_setup_%d=%s; " % (own, depth, quoted(setup))
        return setup, script

    def _value(self, variable: Variable, texts: list[bytes]) -> bytes:
        placeholder = self.placeholders[variable.symbol]
        if placeholder.counter:
            return b"$((${%s?} + 1))" % placeholder.counter.encode()
        if variable.form == "joined" and placeholder.is_for_each:
            return quoted(b" ".join(placeholder.value(texts, at) for at in range(len(texts))))
        value = placeholder.value(texts, variable.position)
        if variable.form in ("text", "joined"):
            return quoted(value)
        if not (found := _INTEGER.fullmatch(value)) or abs(number := int(found[1])) >> 63:
            raise ValueError(f"is no integer, and {placeholder.spelling} stands in arithmetic")
        if variable.form != "decimal":
            return found[1]
        return b"' %d'" % number if number < 0 else b"%d" % number  # `x--1` would be a decrement

    def _only(self, symbol: str, form: Form) -> Variable:
        placeholder = self.placeholders[symbol]
        if self._count > 1 and placeholder.is_for_each:
            raise Misuse(
                f"{placeholder.spelling} stands where one input fits, and a task has several;"
                " loop over them with `for`, or name a column"
            )
        return Variable(symbol, form)

    def _close(self, text: str, variable: Callable[[str], Variable]) -> str:
        return _OPEN.sub(lambda it: self._name(variable(chr(ord(it[0]) - _SHIFT))), text)

    def _name(self, variable: Variable) -> str:
        return self._variables.setdefault(variable, f"uem_{len(self._variables)}")


def quoted(word: bytes) -> bytes:
    return b"'%s'" % word.replace(b"'", b"'\\''") if _NEEDS_QUOTES.search(word) else word


def _symbols(text: str) -> list[str]:
    """Those of its open references."""
    return [chr(ord(it) - _SHIFT) for it in _OPEN.findall(text)]
