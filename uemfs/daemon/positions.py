"""Where in a TOML file a fault lies."""

import re
import tomllib

MAX_SHOWN_CHARS = 60

_POSITION = re.compile(r" \(at (?:line (\d+), column (\d+)|end of document)\)$")


def line_of(keys: tuple[str, ...], text: str) -> str:
    """`:LINE`, as near as can be told: tomllib keeps no positions."""
    start, line = 0, ""
    for key in keys:
        pattern = rf"""^(?:[^#\n]*[{{,.])?[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]"""
        if found := re.compile(pattern, re.MULTILINE).search(text, start):
            start = found.start()
            line = f":{text.count(chr(10), 0, start) + 1}"
    return line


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
