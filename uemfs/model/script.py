"""A batch script: its text as it is run, its interpreter, and its directives."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_SCRIPT_BYTES = 1 << 20

_BEFORE_SHEBANG = re.compile(rb"\A\s+(?=#!)")
# `#uem run x` is a command that has been commented out, and `##UEM` or `# UEM` a directive.
_DIRECTIVE = re.compile(rb"[ \t]*+#(UEM(?!\w)|(?i:uem)(?=\s++-)|(?:SBATCH|PBS|BSUB)(?=\s++-))(.*)")
_HERE_DOCUMENT = re.compile(rb"""(?<!<)<<-?[ \t]*+['"\\]?([A-Za-z_]\w*+)""")


class Directive(NamedTuple):
    line: int  # from 1
    scheduler: str  # UEM, or another's word
    text: str  # all after that
    is_late: bool  # a command comes before it


def check(script: bytes) -> None:
    """Raises ValueError for what no interpreter could be given."""
    if script.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("the script is saved as UTF-16; save it as UTF-8")
    if b"\0" in script:
        raise ValueError("the script holds a NUL byte; start a binary with `uem submit` or `exec`")
    if len(script) > MAX_SCRIPT_BYTES:
        raise ValueError(f"a script may have {MAX_SCRIPT_BYTES >> 20} MiB; keep data in a file")
    if not _with_plain_lines(script).strip():
        raise ValueError("the script is empty")


def runnable(script: bytes) -> bytes:
    """Without a byte-order mark, CRLF, or blanks before `#!`."""
    return _BEFORE_SHEBANG.sub(b"", _with_plain_lines(script))


def interpreter(text: bytes) -> list[bytes]:
    """What `#!` names, and as in Linux the rest of its line as one word. Empty without `#!`."""
    return text[2:].partition(b"\n")[0].strip().split(None, 1) if text.startswith(b"#!") else []


def directives(script: bytes) -> Iterator[Directive]:
    """Those in a here-document belong to a script that this one writes."""
    is_late, document_end = False, b""
    for number, line in enumerate(_with_plain_lines(script).split(b"\n"), 1):
        if document_end:
            document_end = b"" if line.strip() == document_end else document_end
        elif found := _DIRECTIVE.match(line):
            text = found[2].decode(errors="surrogateescape")
            yield Directive(number, found[1].decode().upper(), text, is_late)
        elif line.lstrip()[:1] not in b"#":
            opening = _HERE_DOCUMENT.search(line)
            is_late, document_end = True, opening[1] if opening else b""


def _with_plain_lines(script: bytes) -> bytes:
    script = script.removeprefix(codecs.BOM_UTF8)
    if b"\n" not in script:
        return script.replace(b"\r", b"\n")
    return script.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").removesuffix(b"\r")
