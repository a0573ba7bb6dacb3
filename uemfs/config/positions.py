"""Where in a TOML file a fault lies."""

import re
import tomllib
from collections.abc import Sequence

MAX_SHOWN_CHARS = 60

_POSITION = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)$")


def line_of(keys: Sequence[str | int], text: str) -> str:
    """`:LINE`, as near as can be told: tomllib keeps no positions."""
    start, line, starts = 0, "", []
    for key in keys:
        if isinstance(key, str):
            pattern = rf"""^(?:[^#\n]*[{{,.])?[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]"""
            starts = _starts(pattern, text, start) or _starts(f"(?i){pattern}", text, start)
        # A number picks one of the headers that the key before it has found.
        if (skipped := 0 if isinstance(key, str) else key - 1) < len(starts):
            start = starts[skipped]
            line = f":{text.count(chr(10), 0, start) + 1}"
    return line


def _starts(pattern: str, text: str, start: int) -> list[int]:
    return [found.start() for found in re.compile(pattern, re.MULTILINE).finditer(text, start)]


def syntax_fault(error: tomllib.TOMLDecodeError, text: str) -> str:
    """`:LINE: ` and a sentence, which shows the line, and in it what an editor would hide."""
    lines, position = text.rstrip().split("\n"), _POSITION.search(str(error))
    number = min(int(position[1]), len(lines)) if position and position[1] else len(lines)
    line, cause = lines[number - 1], _POSITION.sub("", str(error))
    odd = line[int(position[2]) - 1 :][:1] if position and position[2] else ""
    if not odd.isascii():
        remedy = f"{odd!a} is no plain quote or space; type the line again"
    elif cause.startswith("Cannot"):  # overwrite a value, or declare a table twice
        remedy = "give each key and each [table] once"
    else:
        remedy = 'write it like name = "n1", mem = "4G", cpus = 4 or zeroconf = false'
    return f":{number}: {line.strip(' ')[:MAX_SHOWN_CHARS]!r} is not TOML ({cause}); {remedy}"
