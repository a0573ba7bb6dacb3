"""The shell for lines that people write: bash, or /bin/sh where there is none."""

import errno
import os

from .words import plain_words

_FUNCTION = b"BASH_FUNC_"
# What dash takes for something else, or fails at in a way that the rest of the line can hide.
_BASH_MARKS = (b"&>", b"|&", b"<<<", b"<(", b">(", b"$'", b'$"', b"$[", b"=(", b"${!")
_BASH_VARIABLES = b"BASH EPOCH EUID HOSTNAME OSTYPE PIPESTATUS RANDOM SECONDS SRANDOM UID".split()
_BASH_COMMANDS = frozenset(
    b"""[[ builtin caller compgen coproc declare dirs disown enable function let mapfile popd pushd
    readarray select shopt source time typeset""".split()
)
_BASH_OPTIONS = {
    b"[": (b"==", b"-v"),
    b"test": (b"==", b"-v"),
    b"echo": (b"-e", b"-E", b"-ne", b"-en"),
    b"export": (b"-f", b"-n"),
    b"printf": (b"-v",),
    b"read": (b"-a", b"-d", b"-n", b"-N", b"-t", b"-u", b"-ra", b"-rd"),
    b"set": (b"pipefail",),
    b"trap": (b"ERR",),
    b"wait": (b"-n",),
}
_BEFORE_COMMAND = frozenset(b"! { if then elif else while until do".split())
_SEPARATORS = bytes.maketrans(b";&|()`", b"\n" * 6)
_NAME_AS_X = bytes(ord("x") if bytes([it]).isalnum() or it == ord("_") else it for it in range(256))


class Shell:
    """The one for commands that have this environment."""

    def __init__(self, environment: dict[bytes, bytes]) -> None:
        self._search_path = environment.get(b"PATH", b"")
        self._bash: bytes | None = None
        self.functions = {
            name.removeprefix(_FUNCTION).rstrip(b"%()"): body
            for name, body in environment.items()
            if name.startswith(_FUNCTION)
        }

    @property
    def bash(self) -> bytes:
        """Its path, or empty."""
        if self._bash is None:
            self._bash = _find_bash(self._search_path)
        return self._bash

    def plain_words(self, line: bytes) -> list[bytes] | None:
        """The words of a line that means the same with no shell, or else None."""
        words = plain_words(line)
        if words and words[0] in self.functions and line.split(None, 1)[0] != b"exec":
            return None
        return words

    def command(self, script: bytes) -> list[bytes]:
        """The words that run it. Raises OSError if it needs bash, and there is none."""
        if self.bash:
            return [self.bash, b"--norc", b"-c", b"--", script]  # or under ssh it reads ~/.bashrc
        if found := bashism(script, frozenset(self.functions)):
            raise OSError(
                errno.ENOENT,
                f"`{os.fsdecode(found)}` needs bash, which this machine lacks;"
                " install it, or write the line for /bin/sh",
            )
        return [b"/bin/sh", b"-c", b"--", script]


def bashism(script: bytes, functions: frozenset[bytes] = frozenset()) -> bytes:
    """Something in the script that only bash understands, if there is any."""
    bare, expanded = _outside_quotes(script)
    if b"eval" in bare.split():
        evaluated = script.partition(b"eval")[2].replace(b'"${IFS#??}"', b"\n").replace(b"'", b"")
        bare, expanded = b"%s\n%s" % (bare, evaluated), b"%s\n%s" % (expanded, evaluated)
    found = [mark for mark in _BASH_MARKS if mark in bare]
    found += [b"(("] * (b"((" in bare.replace(b"$((", b"").replace(b"(((", b""))
    variables = expanded.replace(b"${", b"$")
    found += [b"$" + name for name in _BASH_VARIABLES if b"$" + name in variables]
    for command in bare.translate(_SEPARATORS).split(b"\n"):
        words = [word for word in command.split() if word not in _BEFORE_COMMAND]
        found += filter(_is_brace_expansion, words)
        while words and b"=" in words[0]:
            name = words.pop(0).partition(b"=")[0]
            found += [name + b"="] * name.endswith((b"+", b"]"))
        if words and (words[0] in _BASH_COMMANDS or words[0] in functions):
            found.append(words[0])
        elif words:
            found += [words[0] + b" " + it for it in _BASH_OPTIONS.get(words[0], ()) if it in words]
    for rest in expanded.split(b"${")[1:]:
        operator = rest.lstrip(b"#").translate(_NAME_AS_X).lstrip(b"x")[:2]
        if operator[:1] in b"/^,[@" or (operator[:1] == b":" and operator[1:] not in b"-=+?"):
            found += [b"${" + rest.partition(b"}")[0] + b"}"] * (not rest.startswith(b"@"))
    return found[0] if found else b""


def _is_brace_expansion(word: bytes) -> bool:
    insides = [it.partition(b"}") for it in word.replace(b"${", b"").split(b"{")[1:]]
    return any(closed and (b"," in inside or b".." in inside) for inside, closed, _ in insides)


def _outside_quotes(script: bytes) -> tuple[bytes, bytes]:
    """The script without what quotes and comments hide; and the same with double quotes' text."""
    bare, expanded = bytearray(), bytearray()
    opened = [b""]
    at = 0
    while letter := script[at : at + 1]:
        in_quotes, end = opened[-1] == b'"', at + 1
        if letter == b"\\":
            letter, end = b"_", at + 2
        elif letter == b"'" and not in_quotes:
            end = script.find(b"'", end) + 1 or len(script)
        elif letter == b"#" and not in_quotes and bare[-1:] in b" \t\n;":
            letter, end = b"\n", script.find(b"\n", end) + 1 or len(script)
        elif letter == opened[-1]:
            opened.pop()
            letter = b"_" if in_quotes else letter
        elif letter in b'"`':
            opened.append(letter)
        elif script.startswith(b"$(", at) or (letter == b"(" and not in_quotes):
            opened.append(b")")
            end += letter == b"$"
            letter = script[at:end]
        if not (in_quotes and opened[-1] == b'"'):
            bare += letter
        expanded += letter
        at = end
    return bytes(bare), bytes(expanded)


def _find_bash(search_path: bytes) -> bytes:
    for directory in (*search_path.split(b":"), b"/bin", b"/usr/bin"):
        path = directory + b"/bash"
        if directory.startswith(b"/") and os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return b""
