"""Reading the `#UEM` lines of a script as options."""

import re
import shlex
from collections.abc import Iterable

from uemfs.cli.parser import Misuse, Options, UemCommand
from uemfs.model import query, script
from uemfs.model.script import Directive

_BEFORE_COMMENT = re.compile(r"""(?>[^'"\\#]|\\.|'[^']*+'|"(?>[^"\\]|\\.)*+"|(?<=\S)\#)*+""")


def with_directives(command: UemCommand, given: Options, text: bytes, name: str) -> Options:
    """The options of the script `name`, under those of the command line. Raises Misuse."""
    options, _ = command.parse([])
    found = list(script.directives(text))
    own = [it for it in found if it.scheduler == "UEM"]
    for directive in own or found:  # a script may also serve another scheduler
        try:
            options = _add(command, options, directive)
        except Misuse as misuse:
            raise Misuse(f"line {directive.line} of {name}: {misuse}") from None
    terms = overridden(options.on.split("/"), given.on.split("/"))
    for key, value in vars(given).items():
        if value is not None and value is not False and value != "":
            setattr(options, key, value)
    options.on = terms
    return options


def _add(command: UemCommand, earlier: Options, directive: Directive) -> Options:
    if directive.scheduler != "UEM":
        raise Misuse(
            f"#{directive.scheduler} lines are not read; say the same in lines like"
            " `#UEM --on cpus=4/time=2h`"
        )
    if directive.is_late:
        raise Misuse("this directive follows a command; move it to the top, or write ##UEM")
    options, operands = command.parse(_words(directive.text), earlier)
    if operands:
        hint = f" (did you mean --on {operands[0]}?)" * bool(re.match(r"\w+=", operands[0]))
        raise Misuse(f"{operands[0]!r} is not an option{hint}")
    try:
        query.parse(tuple(filter(None, options.on.split("/"))))
    except OSError as error:
        raise Misuse(error.strerror) from None
    return options


def _words(text: str) -> list[str]:
    """As a shell splits them, with nothing expanded. Text from a web page has no-break spaces."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    code = _BEFORE_COMMENT.match(text)
    assert code
    if (stray := text[code.end() :][:1]) not in "#":
        raise Misuse("a directive cannot be continued" if stray == "\\" else f"unbalanced {stray}")
    return shlex.split(code[0])


def overridden(earlier: Iterable[str], later: list[str]) -> str:
    """Terms of one path all hold, so `time=1h` and `time=2h` together would mean an hour."""

    def key(term: str) -> str:
        return term.lower().partition("=")[0]

    replaced = set(map(key, later))
    return "/".join(filter(None, [*(it for it in earlier if key(it) not in replaced), *later]))
