"""`uem completion`. What it offers comes from the commands' declarations and from the tree."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from stat import S_ISDIR

from uemfs.cli.dispatch import uem
from uemfs.cli.options import ADDR
from uemfs.cli.parser import Misuse, Option, Options, UemCommand, one_of
from uemfs.cli.streams import show
from uemfs.client.address import find
from uemfs.client.search import infos, partly
from uemfs.client.session import Session
from uemfs.client.text import join
from uemfs.model.term_table import TERMS

_SCRIPTS = {
    "bash": "complete -o default -o nospace -C 'uem completion --line bash' uem",
    "zsh": """\
_uem() {
    local -a ways=(${(f)"$(COMP_LINE=${(j: :)words[1,CURRENT]} uem completion --line zsh)"})
    (( $#ways )) || { _default; return }
    compadd -S '' -- ${(M)ways:#*[/=]}
    compadd -- ${ways:#*[/=]}
}
(( $+functions[compdef] )) || { autoload -U compinit && compinit }
compdef _uem uem""",
    "fish": "complete -c uem -a '(COMP_LINE=(commandline -cp) uem completion --line fish)'",
}
_PLAIN = re.compile(r"[\w.,/=+:@%-]+")  # others' names and tags must not become shell syntax
_CURSOR = "-\0"  # stands for the word being typed, to see what the parser takes it for


@UemCommand(
    "completion SHELL [WORD...]",
    "Print what makes bash, zsh or fish complete commands, options, terms, job ids and paths.",
    [Option("--line", "print the completions of COMP_LINE instead; the shell calls this"), ADDR],
    'eval "$(uem completion bash)"    # in ~/.bashrc; for fish: uem completion fish | source',
    verbatim_from=1,
).does
def completion(options: Options, shell: str, *words: str) -> int:
    shell = one_of("SHELL", shell, _SCRIPTS)
    if not options.line:
        show(_SCRIPTS[shell])
        return 0
    line = os.environ.get("COMP_LINE", "")
    with suppress(OSError, ValueError, Misuse):  # no server, an open quote, or a wrong option
        if shell == "bash":
            line = line[: int(os.environ.get("COMP_POINT", len(line)))]
        _, *before, typed = shlex.split(line + "\0")
        typed = typed[:-1]
        found = _candidates(uem, before, typed, None)
        for word in sorted({it for it in found if it.startswith(typed) and _PLAIN.fullmatch(it)}):
            if shell == "bash" and words[1:]:  # it replaces only what follows the last = or :
                word = word[len(typed) - len(words[1]) :] + " " * (word[-1] not in "/=")
            show(word)
    return 0


def _candidates(
    command: UemCommand, before: list[str], typed: str, address: str | None
) -> Iterable[str]:
    given, operands = command.split([*before, _CURSOR])
    values = dict(given)
    address = values.get("--addr", address)
    if command.load and operands and operands[0] in command.subcommands:
        return _candidates(command.load(operands[0]), operands[1:-1], typed, address)
    if _CURSOR in values and typed.startswith("-"):
        return (option.name for option in command.options)
    for option in command.options:
        if values.get(option.name) == _CURSOR:
            if option.placeholder == "TERMS":
                return _terms(address, typed)
            return option.choices or option.hints()
    operands = [word for word in operands if word != _CURSOR]
    if command.subcommands:
        return command.subcommands if operands in ([], ["help"]) else ()
    names = command.operands or [""]
    match names[min(len(operands), len(names) - 1)].strip("[.]"):
        case "TERMS":
            return _terms(address, typed)
        case "JOB" if "=" in typed:
            return _terms(address, typed)
        case "ID" | "JOB":
            return (name for name, _ in _entries(address, "proc") if "." in name)
        case "PATH":
            directory = typed[: typed.rfind("/") + 1]
            entries = _entries(address, join(directory))
            return (directory + name + "/" * S_ISDIR(mode) for name, mode in entries)
        case "WORD" if len(operands) == 1:
            return _verbs(join(operands[0]))
        case "SHELL":
            return _SCRIPTS
    return ()


def _verbs(path: str) -> Iterable[str]:
    from uemfs.verbs.tables import TABLES  # slow to import

    match path.split("/"):
        case ["ctl"]:
            return [*TABLES["server"], *TABLES["node"]]
        case ["policy", "ctl"]:
            return TABLES["policy"]
        case ["proc", *_, "ctl"] | [*_, "clone"]:
            return TABLES["job"]
        case [*_, "ctl"]:
            return TABLES["node"]
    return ()


def _entries(address: str | None, path: str) -> list[tuple[str, int]]:
    return partly(lambda: Session(find(address), patience_s=0).listdir(path))[0]


def _terms(address: str | None, typed: str) -> Iterable[str]:
    earlier, slash, last = typed.rpartition("/")
    key, equals, _ = last.partition("=")
    nodes, _ = partly(lambda: infos(Session(find(address), patience_s=0), "kind=node"))
    if equals:
        terms = [f"{key}={node[key]}" for node in nodes if key in node]
    else:
        terms = [name + "=" * bool(spec.value) for name, spec in TERMS.items()]
        terms += [tag + "=" * bool(node[tag]) for node in nodes for tag in node]
    return (earlier + slash + term for term in terms)
