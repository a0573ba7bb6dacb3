"""Telling the lines that need a shell from those that mean the same without one."""

_NUMBER = b"UEM_TASK="
_BLANKS = b" \t"
_ORDINARY = bytes(
    byte for byte in range(256) if byte not in b"|&;<>()$`\\\"'*?[]{}#~!\n\r\v\f"
)  # fmt: skip
# What dash or bash does itself. `true` and `false` are left out: the programs do the same.
SHELL_WORDS = frozenset(
    b""". : alias bg bind break builtin caller case cd chdir command compgen complete compopt
    continue coproc declare dirs disown do done echo elif else enable esac eval exec exit export
    fc fg fi for function getopts hash help history if in jobs kill let local logout mapfile popd
    printf pushd pwd read readarray readonly return select set shift shopt source suspend test
    then time times trap type typeset ulimit umask unalias unset until wait while""".split()
)


def numbered(line: bytes, index: bytes) -> tuple[bytes, bytes]:
    """A task's UEM_TASK and its command. `UEM_TASK=7; COMMAND` needs no shell for its start."""
    if line.startswith(_NUMBER):
        number, _, command = line.removeprefix(_NUMBER).partition(b"; ")
        if number.isdigit() and command:
            return number, command
    return index, line


def plain_words(line: bytes) -> list[bytes] | None:
    """The words of a line that only names a program and its arguments, or else None."""
    special = line.translate(None, _ORDINARY)
    words = _unquoted(line) if special else line.split()
    if not words:
        return None
    if words[0] == b"exec" and len(words) > 1 and not words[1].startswith(b"-"):
        return words[1:] if words[1] else None
    return None if words[0] in SHELL_WORDS or b"=" in words[0] or not words[0] else words


def _unquoted(line: bytes) -> list[bytes] | None:
    """The words, if single quotes are all the syntax that the line has."""
    parts = line.split(b"'")
    if len(parts) % 2 == 0 or any(bare.translate(None, _ORDINARY) for bare in parts[::2]):
        return None
    words: list[bytes] = []
    joined = False  # the next piece goes on with the last word
    for number, part in enumerate(parts):
        quoted = number % 2 == 1
        if not (quoted or part):
            continue
        pieces = [part] if quoted else part.split()
        if joined and (quoted or part[0] not in _BLANKS):
            words[-1] += pieces.pop(0)
        words += pieces
        joined = quoted or part[-1] not in _BLANKS
    return words
