"""Reading a script as bash does, and writing it again with references for its placeholders.

What is malformed passes through, for the shell to complain of.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from uemfs.cli.map.placeholders import SYMBOL
from uemfs.cli.map.script.bindings import EXPANDED_AGAIN, READ_AS_CODE, Bindings
from uemfs.cli.map.script.commands import (
    ASSIGNMENT,
    ShellWord,
    assign,
    bind_operands,
    guard_printed,
    shell_operands,
)

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_OPERATOR = re.compile(r";;&?|;&|&&|\|[|&]?|[;&()\n]")
_REDIRECTION = re.compile(r"(?:\d*|\{\w+\})(<<<|<<-?|[<>]&|<>|>>|>\||[<>](?!\())|(&>>?)")
_WORD_END = " \t\n;&|()<>"
_RESERVED = re.compile(r"[!{}]|if|then|elif|else|fi|while|until|do|done|time|-p|coproc")
_PREFIXES = frozenset(["builtin", "command", "-p", "--"])
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ARRAY = re.compile(r"([A-Za-z_]\w*)\+?=", re.ASCII)
_SUBSCRIPTED = re.compile(r"([A-Za-z_]\w*)?\[(?=(?:[^\[\]\n]|\[[^\]\n]*\])*\]\+?=)", re.ASCII)
_SIMPLE_EXPANSION = re.compile(r"\$(?:[A-Za-z_]\w*|[-\d@*#?$!])", re.ASCII)
_PARAMETER = re.compile(r"([#!](?!\}))?(\w+|[-@*#?$!]|)", re.ASCII)
_DEFAULTING = re.compile(r":?[-=+?]")
_BOUND = "[-\\d\ue000-\ue7ff]+"
_SEQUENCE = re.compile(rf"\{{{_BOUND}\.\.{_BOUND}(?:\.\.{_BOUND})?\}}")
_ANSI_ESCAPE = re.compile(r"\\(?:x[\da-fA-F]{1,2}|[0-7]{1,3}|[uU][\da-fA-F]+|c?[\0-\xff])")
_ANSI_LETTERS = {"\\n": "\n", "\\t": "\t", "\\\\": "\\", "\\'": "'", '\\"': '"'}
_BACKQUOTED = re.compile(r"(?:[^`\\]|\\.)*", re.DOTALL)
_OPAQUE = re.compile("([\U000f0000-\U000fffff])")
_FIRST_OPAQUE = 0xF0000


@dataclass
class _Expansion:
    source: str
    text: str
    is_quoted: bool


@dataclass
class _PendingDocument:
    delimiter: ShellWord
    strips_tabs: bool
    is_script: bool = False


@dataclass
class _SimpleCommand:
    words: list[ShellWord] = field(default_factory=list)
    documents: list[_PendingDocument] = field(default_factory=list)
    here_strings: list[ShellWord] = field(default_factory=list)
    source: "_SimpleCommand | None" = None  # the one that is piped into it


def rewrite(script: str, bindings: Bindings) -> str:
    return bindings.placeholders.spelled(_Scanner(script, bindings, 0, count()).commands())


class _Scanner:
    def __init__(self, text: str, bindings: Bindings, depth: int, serial: Iterator[int]) -> None:
        self._text, self._at = text, 0
        self._bindings, self._depth, self._serial = bindings, depth, serial
        self._expansions: dict[str, _Expansion] = {}

    def commands(self, closer: str = "") -> str:
        """Up to the end, or up to and with the `closer` of a substitution."""
        out: list[ShellWord] = []
        command, awaited = _SimpleCommand(), list[_PendingDocument]()
        opened: list[str] = []  # "(", and "case" or "pattern" for where we are in each `case`
        while self._blanks(out):
            words = command.words
            if self._sees("((") and all(it.text == "for" for it in words) and self._arithmetic(out):
                words.clear()
            elif found := self._take(_REDIRECTION):
                out.append(ShellWord(found[0]))
                self._redirect(found[1] or found[2], command, out)
            elif found := self._take(_OPERATOR):
                operator = found[0]
                out.append(ShellWord(operator))
                if not (words and words[0].text == "case"):
                    self._finish(command)
                    awaited += command.documents
                    command = _SimpleCommand(source=command if operator == "|" else None)
                if operator == "\n":
                    out += (ShellWord(self._document(it)) for it in awaited)
                    awaited.clear()
                elif not _follow(operator, opened) and closer:
                    break
            else:
                out.append(word := self._word(may_assign=True))
                self._place(word, command, opened, out)
        self._finish(command)
        return "".join(self._bindings.joined(word.text) for word in out)

    def _place(
        self, word: ShellWord, command: _SimpleCommand, opened: list[str], out: list[ShellWord]
    ) -> None:
        words = command.words
        if word.text == "esac" and not words and opened[-1:] in (["case"], ["pattern"]):
            opened.pop()
        elif opened[-1:] == ["pattern"] or (not words and _RESERVED.fullmatch(word.text)):
            pass
        elif not words and ASSIGNMENT.match(word.text) and ASSIGNMENT.match(word.value):
            assign(self._bindings, word)
        elif not words and word.text == "[[":
            self._condition(word, out)
        elif len(words) == 2 and (words[0].text, word.text) == ("case", "in"):
            words.clear()
            opened.append("pattern")
        elif len(words) == 1 and words[0].text == "function":
            words.clear()
        elif len(words) == 2 and (words[0].text, word.text) == ("for", "do"):
            bind_operands(self._bindings, words)
            words.clear()
        else:
            words.append(word)

    def _condition(self, first: ShellWord, out: list[ShellWord]) -> None:
        words = [first]
        while words[-1].text != "]]" and self._blanks(out):
            word = self._word()
            words.append(word if word.text else ShellWord(self._next()))
            out.append(words[-1])
        bind_operands(self._bindings, words)

    def _redirect(self, operator: str, command: _SimpleCommand, out: list[ShellWord]) -> None:
        self._blanks(out)
        out.append(word := self._word())
        if operator == "<<<":
            command.here_strings.append(word)
        elif operator.startswith("<<"):
            command.documents.append(_PendingDocument(word, operator == "<<-"))
        else:
            self._bindings.guard(word.text * (operator == ">&"), EXPANDED_AGAIN)
            word.text = self._bindings.single(word.text)

    def _finish(self, command: _SimpleCommand) -> None:
        words = command.words
        while words and words[0].value in _PREFIXES:
            words = words[1:]
        if not words:
            return
        position, reads_script = shell_operands(words)
        if words[0].value in ("eval", "trap"):
            script = [word for word in words[1:] if word.text != "--"]
            self._nest(script if words[0].value == "eval" else script[:1], self._depth)
        elif position is not None:
            self._nest([words[position]], self._depth + 1)
        elif reads_script:
            source = command.source
            is_relayed = source and [it.value for it in source.words] == ["cat"]
            for document in (source if source and is_relayed else command).documents:
                document.is_script = True
            self._nest(command.here_strings[-1:], self._depth + 1)
            guard_printed(self._bindings, source.words if source else [])
        bind_operands(self._bindings, words)
        for word in words:
            word.text = self._bindings.repeated(word.text)

    def _nest(self, words: list[ShellWord], depth: int) -> None:
        """These words, joined, are a script."""
        if (script := self._inner_script(" ".join(word.value for word in words), depth)) is None:
            return
        text = f'"{self._bindings.inner_setup(depth)}"' if depth > self._depth else ""
        for piece in filter(None, _OPAQUE.split(script)):
            if expansion := self._expansions.get(piece):
                text += f'"{expansion.text}"' if expansion.is_quoted else expansion.text
            else:
                text += "'{}'".format(piece.replace("'", "'\\''"))
        for word in words:
            word.text, text = self._bindings.joined(text), ""

    def _inner_script(self, script: str, depth: int) -> str | None:
        """None if it can stay as it is."""
        for piece in _OPAQUE.findall(script):
            if expansion := self._expansions.get(piece):
                self._bindings.guard(expansion.source, READ_AS_CODE)
        rewritten = _Scanner(script, self._bindings, depth, self._serial).commands()
        return rewritten if SYMBOL.search(script) else None

    def _document(self, document: _PendingDocument) -> str:
        """Its text and its last line."""
        bindings, delimiter = self._bindings, document.delimiter
        tabs = "\t*" * document.strips_tabs
        ending = re.compile(rf"^{tabs}{re.escape(delimiter.value)}$\n?|\Z", re.MULTILINE)
        found = ending.search(self._text, self._at)
        assert found
        body, last_line, self._at = self._text[self._at : found.start()], found[0], found.end()
        inner = _Scanner(body, bindings, self._depth, self._serial)
        is_literal = delimiter.text != delimiter.value
        word = ShellWord(body, body) if is_literal else inner._quoted("")
        script = re.sub(f"(?m)^{tabs}", "", word.value) if document.is_script else ""
        if (rewritten := inner._inner_script(script, self._depth + 1)) is not None:
            texts = {key: it.text for key, it in inner._expansions.items()}
            text = _OPAQUE.sub(lambda it: texts.get(it[0], it[0]), _escaped(rewritten))
            text = bindings.inner_setup(self._depth + 1) + text
        elif is_literal and SYMBOL.search(body):
            text = SYMBOL.sub(lambda it: bindings.reference(it[0]), _escaped(body))
        else:
            return word.text + last_line
        name = delimiter.value
        delimiter.text = name if _NAME.fullmatch(name) else f"UEM_END_{self._depth}"
        return text + last_line.replace(name, delimiter.text, 1)

    def _word(self, may_assign: bool = False, ends: str = _WORD_END) -> ShellWord:
        word = ShellWord()
        if may_assign and (found := self._take(_SUBSCRIPTED)):
            word.text = found[0] + self._subscript(found[1] or "")
            word.value = f"{found[0]}{self._opaque('', '0', False)}]"
        while letter := self._text[self._at : self._at + 1]:
            start = self._at
            if ends == _WORD_END and self._skip("<(", ">("):
                text = f"{letter}({self.commands(')')}"
                piece = ShellWord(text, self._opaque(self._text[start : self._at], text, False))
            elif letter == "(" and (array := _ARRAY.fullmatch(word.text)):
                piece = self._elements(array[1])
            elif letter == "(" and word.text != "!" and word.text.endswith(tuple("?*+@!")):
                opener, inner = self._next(), self._word(ends=")")
                closer = self._next()
                piece = ShellWord(opener + inner.text + closer, opener + inner.value + closer)
            elif letter in ends:
                break
            else:
                piece = self._unquoted()
            word.text += piece.text
            word.value += piece.value
        return word

    def _unquoted(self) -> ShellWord:
        if found := self._take(_SEQUENCE):
            text = SYMBOL.sub(lambda it: self._bindings.inline(it[0]), found[0])
            return ShellWord(text, found[0])
        if self._skip("'"):
            end = (self._text.find("'", self._at) + 1 or len(self._text) + 1) - 1
            value, self._at = self._text[self._at : end], end
            text = SYMBOL.sub(lambda it: f"""'"{self._bindings.reference(it[0])}"'""", value)
            return ShellWord(f"'{text}{self._next()}", value)
        if self._skip("$'"):
            return self._ansi_quoted()
        if opener := self._skip('"', '$"'):
            inner = self._quoted('"')
            return ShellWord(opener + inner.text + self._next(), inner.value)
        if self._skip("\\"):
            letter = self._bindings.placeholders.spelled(self._next())
            return ShellWord(f"\\{letter}", letter.strip("\n"))
        return self._piece(is_quoted=False)

    def _ansi_quoted(self) -> ShellWord:
        word = ShellWord("$'")
        while not self._sees("'") and self._at < len(self._text):
            if found := self._take(_ANSI_ESCAPE):
                text = found[0]
                value = _ANSI_LETTERS.get(text) or self._opaque("", f"$'{text}'", False)
            elif SYMBOL.match(value := self._next()):
                text = f"""'"{self._bindings.reference(value)}"$'"""
            else:
                text = value.replace("\\", "\\\\")
            word.text += text
            word.value += value
        word.text += self._next()
        return word

    def _quoted(self, closer: str, opener: str = "") -> ShellWord:
        """Text that is expanded as if in double quotes, up to the `closer` or the end."""
        word, depth = ShellWord(), 0
        while (letter := self._text[self._at : self._at + 1]) and (letter != closer or depth):
            depth += (letter == opener) - (letter == closer)
            if self._skip("\\"):
                if self._sees("$", "`", "\\", "\n", closer or "$", '"' if closer else "$"):
                    letter = self._next()
                    piece = ShellWord(f"\\{letter}", letter.strip("\n"))
                else:
                    piece = ShellWord("\\\\" if SYMBOL.match(self._text, self._at) else "\\", "\\")
            elif letter == '"' and closer:
                piece = self._unquoted()
            else:
                piece = self._piece(is_quoted=True, in_double_quotes=closer == '"')
            word.text += piece.text
            word.value += piece.value
        return word

    def _piece(self, is_quoted: bool, in_double_quotes: bool = False) -> ShellWord:
        """An expansion, a placeholder or one letter."""
        start = self._at
        if text := self._expansion(is_quoted, in_double_quotes):
            return ShellWord(text, self._opaque(self._text[start : self._at], text, is_quoted))
        if SYMBOL.match(letter := self._next()):
            reference = self._bindings.reference(letter)
            return ShellWord(reference if is_quoted else f'"{reference}"', letter)
        must_escape = letter == "$" and SYMBOL.match(self._text, self._at)
        return ShellWord("\\$" if must_escape else letter, letter)

    def _expansion(self, is_quoted: bool, in_double_quotes: bool) -> str:
        out: list[ShellWord] = []
        if self._skip("`"):
            return self._backquoted('$`\\"' if in_double_quotes else "$`\\")
        if found := self._take(_SIMPLE_EXPANSION):
            return found[0]
        if self._skip("${"):
            return self._parameter(is_quoted)
        if self._skip("$["):
            return "$[" + self._subscript("")
        if self._sees("$("):
            self._at += 1
            if self._sees("((") and self._arithmetic(out):
                return "$" + out[0].text
            self._at += 1
            return "$(" + self.commands(")")
        return ""

    def _backquoted(self, escapable: str) -> str:
        found = self._take(_BACKQUOTED)
        assert found
        script = re.sub(f"\\\\([{re.escape(escapable)}])", r"\1", found[0])
        text = _Scanner(script, self._bindings, self._depth, self._serial).commands()
        text = re.sub(r"[\\`]", r"\\\g<0>", text) if SYMBOL.search(script) else found[0]
        return f"`{text}{self._next()}"

    def _arithmetic(self, out: list[ShellWord]) -> bool:
        """Whether the `((` here is arithmetic, and not two subshells."""
        start, self._at = self._at, self._at + 2
        expression = self._quoted(")", "(")
        if self._skip("))"):
            out.append(ShellWord(f"(({self._bindings.integer(expression.text)}))"))
        else:
            self._at = start
        return self._at > start

    def _subscript(self, array: str) -> str:
        if array in self._bindings.associative_names:
            return self._bindings.joined(self._word(ends="]").text) + self._next()
        return self._bindings.integer(self._quoted("]", "[").text) + self._next()

    def _parameter(self, is_quoted: bool) -> str:
        bindings, found = self._bindings, self._take(_PARAMETER)
        assert found
        text, name = "${" + found[0], found[2]
        if found[1] == "!":
            bindings.note_evaluated(f"${name}")
        if self._skip("["):
            text += "[" + self._subscript(name)
        if operator := self._take(_DEFAULTING):
            operand = (self._quoted("}") if is_quoted else self._word(ends="}")).text
            if "=" in operator[0]:
                bindings.unknown_names.add(name)
                operand = bindings.integer(operand) if name in bindings.integer_names else operand
            text += operator[0] + operand
        elif self._sees(":"):
            text += bindings.integer(self._quoted("}").text)
        else:  # a pattern, where quotes count even inside double quotes
            text += bindings.joined(self._word(ends="}").text)
        return text + self._next()

    def _elements(self, array: str) -> ShellWord:
        """The brackets of `array=(...)`."""
        bindings, out = self._bindings, [ShellWord(self._next())]
        bindings.array_names.add(array)
        while self._blanks(out) and not self._sees(")"):
            text = self._next() + self._subscript(array) if self._sees("[") else ""
            text += self._word().text
            if array in bindings.integer_names:
                text = bindings.integer(text)
            out.append(ShellWord(bindings.repeated(text or self._next())))
        text = "".join(word.text for word in out) + self._next()
        return ShellWord(text, self._opaque("", text, False))

    def _opaque(self, source: str, text: str, is_quoted: bool) -> str:
        """The private character for an expansion in a word's value."""
        letter = chr(_FIRST_OPAQUE + next(self._serial))
        self._expansions[letter] = _Expansion(source, text, is_quoted)
        return letter

    def _blanks(self, out: list[ShellWord]) -> bool:
        """Pass over blanks and a comment, and say whether the text goes on."""
        found = self._take(_BLANKS)
        out.append(ShellWord(found[0] if found else ""))
        return self._at < len(self._text)

    def _next(self) -> str:
        letter = self._text[self._at : self._at + 1]
        self._at += len(letter)
        return letter

    def _sees(self, *texts: str) -> bool:
        return self._text.startswith(texts, self._at)

    def _skip(self, *texts: str) -> str:
        seen = next((text for text in texts if self._sees(text)), "")
        self._at += len(seen)
        return seen

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found


def _follow(operator: str, opened: list[str]) -> bool:
    """Keep `opened` up to date. Returns False for a `)` that belongs to none of them."""
    innermost = opened[-1] if opened else ""
    if innermost == "pattern":
        opened[-1] = "case" if operator == ")" else "pattern"
    elif innermost == "case" and operator.startswith((";;", ";&")):
        opened[-1] = "pattern"
    elif operator == "(":
        opened.append("(")
    elif operator == ")":
        return bool(opened and opened.pop())
    return True


def _escaped(text: str) -> str:
    """For a here-document that is expanded."""
    return re.sub(r"[\\$`]", r"\\\g<0>", text)
