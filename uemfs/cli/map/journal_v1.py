"""Finding a task in a journal of format 1, whose entries are `KEY SIZE` and the output.

A key is a digest of the task's line as the release that wrote those made it, so this is a copy
of that release's template, and must never change.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence

HEADER = b"uem map journal 1\n"

_PARTS: dict[bytes, Callable[[bytes], bytes]] = {
    b"{}": lambda path: path,
    b"{.}": lambda path: os.path.splitext(path)[0],
    b"{/}": os.path.basename,
    b"{//}": lambda path: os.path.dirname(path) or b".",
    b"{/.}": lambda path: os.path.splitext(os.path.basename(path))[0],
}
_PLACEHOLDER = re.compile(b"|".join(map(re.escape, _PARTS)))
_SHELL_TOKEN = re.compile(_PLACEHOLDER.pattern + rb"|\$\(|.", re.DOTALL)
_SHELLS = frozenset(b"sh ash bash dash ksh zsh".split())
_NEEDS_QUOTES = re.compile(rb"[^\w@%+=:,./-]|^$")
_SHELL_SYNTAX = re.compile(rb"[\s|&;<>$`]")
_NEWLINE = b"""'"${IFS#??}"'"""  # a task is one line; a shell's IFS is space, tab and newline


class Keys:
    def __init__(self, command: Sequence[bytes]) -> None:
        self._words = list(command)
        self._seen: Counter[bytes] = Counter()
        self._is_script = len(command) == 1 and bool(_SHELL_SYNTAX.search(command[0]))
        if command and not any(map(_PLACEHOLDER.search, command)):
            self._words = [command[0] + b" {}"] if self._is_script else [*command, b"{}"]
        self._script_at = 0 if self._is_script else _script_position(command)

    def next(self, inputs: list[bytes]) -> tuple[bytes, bytes]:
        """Call it for every task, in order. Its keys without output, and with."""
        line = self._line(inputs) if self._words else inputs[0]
        line = _exec([b"sh", b"-c", line]) if b"\n" in line else line
        digest = hashlib.blake2b(line, digest_size=12).digest()
        self._seen[digest] += 1
        return _key(digest, self._seen[digest], False), _key(digest, self._seen[digest], True)

    def _line(self, inputs: list[bytes]) -> bytes:
        words = [b"sh", b"-c"] if self._is_script else []
        for position, word in enumerate(self._words):
            if not _PLACEHOLDER.search(word):
                words.append(word)
            elif position == self._script_at:
                words.append(_script(word, inputs))
            else:
                words += (_filled(word, text) for text in inputs)
        return _exec(words)


def _exec(words: list[bytes]) -> bytes:
    return b"exec " + b" ".join(map(_quoted, words)).replace(b"\n", _NEWLINE)


def _key(digest: bytes, repeat: int, has_output: bool) -> bytes:
    named = b"%s %d %d" % (digest, repeat, has_output)
    return hashlib.blake2b(named, digest_size=12).hexdigest().encode()


def _filled(word: bytes, text: bytes) -> bytes:
    return _PLACEHOLDER.sub(lambda match: _PARTS[match[0]](text), word)


def _quoted(word: bytes) -> bytes:
    return b"'%s'" % word.replace(b"'", b"'\\''") if _NEEDS_QUOTES.search(word) else word


def _script_position(command: Sequence[bytes]) -> int | None:
    """Where the script is in the likes of `sh -c SCRIPT`."""
    in_shell = False
    for position, word in enumerate(command):
        if in_shell and re.fullmatch(rb"-[a-z]*c[a-z]*", word):
            later = range(position + 1, len(command))
            return next((it for it in later if not command[it].startswith(b"-")), None)
        in_shell = in_shell or os.path.basename(word) in _SHELLS
    return None


def _script(script: bytes, inputs: list[bytes]) -> bytes:
    """The script with variables for its placeholders, led by their assignments."""
    variables: dict[bytes, bytes] = {}
    pieces, open_marks, escaped = [], [b""], False
    for token in _SHELL_TOKEN.findall(script):
        quote = open_marks[-1] if open_marks[-1] in (b"'", b'"') else b""
        if token in _PARTS and not escaped:
            values = (_PARTS[token](text) for text in inputs)
            names = [variables.setdefault(it, b"uem_%d" % len(variables)) for it in values]
            token = quote + b" ".join(b'"$%s"' % name for name in names) + quote
        elif escaped:
            pass
        elif token == quote or (token, open_marks[-1]) in ((b")", b"$("), (b"`", b"`")):
            open_marks.pop()
        elif (token in (b"'", b'"') and not quote) or (token in (b"$(", b"`") and quote != b"'"):
            open_marks.append(token)
        escaped = token == b"\\" and not escaped and quote != b"'"
        pieces.append(token)
    assignments = b"".join(b"%s=%s; " % (name, _quoted(it)) for it, name in variables.items())
    return assignments + b"".join(pieces)
