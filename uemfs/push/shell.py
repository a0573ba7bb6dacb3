"""Just enough of the shell's grammar to see which operators are outside all quotes and brackets.

Nothing is interpreted: the result is places in the text, which a real shell gets to run.
"""

import re
from typing import NamedTuple

MAX_DEPTH = 64

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#.*)?")
_WIDTH = r"(?:[ \t]*\[[ \t]*(?:\d+|\$\w+|\$\{\w+\})[ \t]*\]|\[(?![ \t])[^]\s]*\]?)?"
_OPERATOR = re.compile(rf">?\|<{_WIDTH}|>\||\|&|\|(?!\|)")
_BREAK = re.compile(r"&&|\|\||&(?!>)|;(?![;&])")
_RESERVED = re.compile(
    r"(?:[{}!]|if|then|elif|else|fi|for|select|while|until|do|done|case|in|esac)(?=[\s;&|()<>]|\Z)"
)
_REDIRECTION = re.compile(r"<<<|<<-?|[<>]&|&>|<(?!\()|>(?![|(])")
_FUNCTION = re.compile(r"function[ \t]+[\w.:-]+(?:[ \t]*\([ \t]*\))?|[\w.:-]+[ \t]*\([ \t]*\)")
_CONDITION = re.compile(r"\[\[(?=\s)")
_CONDITION_END = re.compile(r"(?<=[\s)])\]\]")
_CASE_END = re.compile(r";;&?|;&")
_ANSI_QUOTED = re.compile(r"\$'(?:[^'\\]|\\.)*'", re.DOTALL)
_PLAIN = re.compile(r"""[^ \t\n;&|()<>'"`\\$]+""")
_QUOTED = {"'": re.compile(r"'[^']*'"), "`": re.compile(r"`(?:[^`\\]|\\.)*`", re.DOTALL)}
_CLOSERS = {"(": ")", "{": "}", "if": "fi", "for": "done", "while": "done", "until": "done"}
_CLOSERS["select"] = "done"
_WITHIN = ("!", "then", "elif", "else", "do")


class ScriptError(ValueError):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: {fault}")


class ShellPiece(NamedTuple):
    """`kind` is "command", "function", "operator", "break" (`;`, `&&`, `||`, `&`) or "boundary"."""

    kind: str
    start: int
    end: int


class HereDocument(NamedTuple):
    operator: int
    start: int
    end: int


class Outline:
    """`lists` has the pieces of each list of commands, the inner ones first and the whole last."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.lists: list[list[ShellPiece]] = []
        self.documents: list[HereDocument] = []
        self._at = self._depth = 0
        self._awaited: list[tuple[int, str, bool]] = []  # operator, last line, strips tabs
        self._list()
        if self._at < len(text):
            raise self.fault(self._at, f"`{text[self._at :].split()[0][:20]}` is out of place")

    def line_of(self, place: int) -> int:
        return self.text.count("\n", 0, place) + 1

    def fault(self, place: int, fault: str) -> ScriptError:
        return ScriptError(self.line_of(place), fault)

    def _list(self) -> None:
        pieces: list[ShellPiece] = []
        while self._blanks():
            start, reserved = self._at, self._reserved()
            if self._newline():
                kind = "boundary"
            elif self._take(_OPERATOR):
                kind = "operator"
            elif self._take(_BREAK):
                kind = "break"
            elif reserved in _WITHIN:
                kind, self._at = "boundary", start + len(reserved)
            elif reserved in ("}", "fi", "done", "esac") or self._sees(")", ";;", ";&"):
                break
            else:
                kind = "function" if self._take(_FUNCTION) else "command"
                self._command()
            pieces.append(ShellPiece(kind, start, self._at))
        self.lists.append(pieces)

    def _command(self) -> None:
        self._blank_lines()
        start, opener = self._at, "(" if self._sees("(") else self._reserved()
        if self._sees("(("):
            self._enclosed("(", ")", quoted=False)
        elif self._take(_CONDITION):
            self._condition(start)
        elif opener == "case" or opener in _CLOSERS:
            self._at += len(opener)
            self._enter(start)
            if opener in ("for", "select"):
                self._word_after_blanks()  # or `for x do` would be one command
            self._cases() if opener == "case" else self._list()
            self._leave(start, opener, _CLOSERS.get(opener, "esac"))
        end = self._at
        while self._blanks() and (self._redirection() or self._word()):
            end = self._at
        if self._sees("("):
            raise self.fault(self._at, "`(` is out of place")
        self._at = end

    def _condition(self, start: int) -> None:
        while not self._take(_CONDITION_END):
            if self._at >= len(self.text):
                raise self.fault(start, "`[[` has no `]]`")
            if not self._special(quoted=False):
                self._at += 1

    def _cases(self) -> None:
        for _subject_and_in in range(2):
            self._blank_lines()
            self._word()
        while self._blank_lines() and self._reserved() != "esac":
            while self._word_after_blanks() or self._skip("(") or self._skip("|"):
                pass
            if not self._skip(")"):
                return
            self._list()
            if not self._take(_CASE_END):
                return

    def _redirection(self) -> bool:
        start, operator = self._at, self._take(_REDIRECTION)
        if operator in ("<<", "<<-") and self._blanks():
            word = self._at
            if self._word():
                last_line = re.sub(r"""['"\\]""", "", self.text[word : self._at])
                self._awaited.append((start, last_line, operator == "<<-"))
        return bool(operator)

    def _newline(self) -> bool:
        if not self._skip("\n"):
            return False
        for operator, last_line, strips in self._awaited:
            tabs = r"\t*" * strips
            ending = re.compile(rf"^{tabs}{re.escape(last_line)}$\n?", re.MULTILINE)
            if not (found := ending.search(self.text, self._at)):
                raise self.fault(operator, f"no line `{last_line}` ends this here-document")
            self.documents.append(HereDocument(operator, self._at, found.end()))
            self._at = found.end()
        self._awaited.clear()
        return True

    def _word_after_blanks(self) -> bool:
        return self._blanks() and self._word()

    def _word(self) -> bool:
        start = self._at
        while self._take(_PLAIN) or self._special(quoted=False) or self._skip("$"):
            if self.text[self._at - 1] in "=?*+@!" and self._sees("("):  # an array, or a pattern
                self._enclosed("(", ")", quoted=False)
        return self._at > start

    def _special(self, quoted: bool) -> bool:
        """Pass over a quotation, an escape or an expansion, if one begins here."""
        start, letter = self._at, self.text[self._at : self._at + 1]
        if letter == "\\":
            self._at = min(start + 2, len(self.text))
        elif letter == "`" or (letter == "'" and not quoted):
            if not self._take(_QUOTED[letter]):
                raise self.fault(start, f"the quote {letter} is never closed")
        elif not quoted and self._take(_ANSI_QUOTED):
            pass
        elif letter == '"':
            self._enclosed('"', '"', quoted=True)
        elif self._sees("${"):
            self._enclosed("${", "}", quoted)
        elif self._sees("$(("):
            self._enclosed("$(", ")", quoted)
        elif self._skip("$(") or (not quoted and (self._skip("<(") or self._skip(">("))):
            self._enter(start)
            self._list()
            self._leave(start, f"{letter}(", ")")
        return self._at > start

    def _enclosed(self, opener: str, closer: str, quoted: bool) -> None:
        start = self._at
        self._at += len(opener)
        self._enter(start)
        while self._at < len(self.text) and not self._sees(closer):
            if closer == ")" and self._sees("("):
                self._enclosed("(", ")", quoted)
            elif self._sees("<(", ">(") or not self._special(quoted):
                self._at += 1
        self._leave(start, opener, closer)

    def _enter(self, start: int) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self.fault(start, f"quotes and brackets may nest {MAX_DEPTH} deep")

    def _leave(self, start: int, opener: str, closer: str) -> None:
        self._depth -= 1
        if not self._skip(closer):
            missing = "is never closed" if opener == closer else f"has no `{closer}`"
            raise self.fault(start, f"`{opener}` {missing}")

    def _blank_lines(self) -> bool:
        while self._blanks() and self._newline():
            pass
        return self._at < len(self.text)

    def _blanks(self) -> bool:
        """Pass over blanks and a comment, and say whether the text goes on."""
        self._take(_BLANKS)
        return self._at < len(self.text)

    def _reserved(self) -> str:
        found = _RESERVED.match(self.text, self._at)
        return found[0] if found else ""

    def _sees(self, *texts: str) -> bool:
        return self.text.startswith(texts, self._at)

    def _skip(self, text: str) -> bool:
        seen = self._sees(text)
        self._at += len(text) * seen
        return seen

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""
