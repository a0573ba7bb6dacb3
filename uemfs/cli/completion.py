"""`uem completion`. Options are read from each command's own help, so they are never stale."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from stat import S_ISDIR

from uemfs import interpreter
from uemfs.cli.dispatch import COMMANDS
from uemfs.cli.streams import show
from uemfs.cli.syntax import Misuse, Syntax
from uemfs.client.address import find
from uemfs.client.search import infos, partly
from uemfs.client.session import Session
from uemfs.client.text import join

_SYNTAX = Syntax(
    "completion SHELL [WORD...]",
    "Print what makes bash, zsh or fish complete commands, options, terms, job ids and paths.",
    {"--line": "print the ways to go on from COMP_LINE instead; the shell calls this"},
    'eval "$(uem completion bash)"    # in ~/.bashrc; for fish: uem completion fish | source',
    verbatim_from=1,
)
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
_TAKE_IDS = ("status", "wait", "logs", "kill")
_TAKE_PATHS = ("ls", "cat", "write")
_TAKE_TERMS = ("ps", "nodes")
_REQUESTS = ("num=", "time=", "in=", "after=", "queue=", "app=", "policy=", "spot", "malleable")
_PLAIN = re.compile(r"[\w.,/=+:@%-]+")  # others' names and tags must not become shell syntax


def completion(arguments: list[str]) -> int:
    options, (shell, *words) = _SYNTAX.parse(arguments)
    if shell not in _SCRIPTS:
        raise Misuse(f"SHELL is one of {', '.join(_SCRIPTS)}, not {shell!r}")
    if "line" not in options:
        show(_SCRIPTS[shell])
        return 0
    line = os.environ.get("COMP_LINE", "")
    with suppress(OSError, ValueError):  # no server, or an open quote
        if shell == "bash":
            line = line[: int(os.environ.get("COMP_POINT", len(line)))]
        _, *before, typed = shlex.split(line + "\0")
        typed = typed[:-1]
        ways = {it for it in _ways(before, typed) if it.startswith(typed) and _PLAIN.fullmatch(it)}
        for way in sorted(ways):
            if shell == "bash" and words[1:]:  # it replaces only what follows the last = or :
                way = way[len(typed) - len(words[1]) :] + " " * (way[-1] not in "/=")
            show(way)
    return 0


def _ways(before: list[str], typed: str) -> Iterable[str]:
    address = None
    if "--addr" in before[:-1]:
        position = before.index("--addr")
        address, before = before[position + 1], before[:position] + before[position + 2 :]
    if not before or before == ["help"]:
        return ("--addr", "--help", "--version") if typed.startswith("-") else COMMANDS
    command = before[0]
    if command not in COMMANDS or "--" in before:
        return ()
    if typed.startswith("-"):
        words = before[:2] if command == "cert" else [command]
        return re.findall(r"(?:^  |, )(--[a-z][a-z-]*)", _help(words), re.MULTILINE)
    if values := _values(command, before[-1]):
        return values
    if before[-1] == "--on" or command in _TAKE_TERMS:
        return _terms(Session(find(address), patience_s=0), typed)
    if command in _TAKE_IDS:
        entries = _entries(address, "proc")
        return (name for name, _ in entries if "." in name)
    if command in _TAKE_PATHS:
        directory = typed[: typed.rfind("/") + 1]
        entries = _entries(address, join(directory))
        return (directory + name + "/" * S_ISDIR(mode) for name, mode in entries)
    if before == ["cert"]:
        return re.findall(r"^ {2,4}([a-z]+)  ", _help(before), re.MULTILINE)
    return _SCRIPTS if before == ["completion"] else ()


def _values(command: str, option: str) -> Iterable[str]:
    """Those of an option that takes one of a few names. Each import is slow, and rarely needed."""
    match command, option:
        case "simulate" | "tune", "--discipline":
            from uemfs.policies.plugins import names

            return names("uemfs.disciplines", {})
        case "simulate", "--policy":
            from uemfs.policies.plugins import names

            return [*names("uemfs.placement", {}), "exhaustive"]
        case "tune", "--metric" | "--bound":
            from uemfs.policies.simulation.metrics import SIGNS

            return SIGNS
        case "trace" | "report", _:
            module = import_module(f"uemfs.cli.{COMMANDS[command][0]}")
            return list(module.VALUES.get(option, ()))
    return ()


def _entries(address: str | None, path: str) -> list[tuple[str, int]]:
    return partly(lambda: Session(find(address), patience_s=0).listdir(path))[0]


def _terms(session: Session, typed: str) -> Iterable[str]:
    earlier, slash, last = typed.rpartition("/")
    key, equals, _ = last.partition("=")
    nodes, _ = partly(lambda: infos(session, "kind=node"))
    if equals:
        terms = [f"{key}={node[key]}" for node in nodes if key in node]
    else:
        terms = [*_REQUESTS, *(it + "=" * bool(node[it]) for node in nodes for it in node)]
    return (earlier + slash + term for term in terms)


def _help(words: list[str]) -> str:
    command = [*interpreter.command("uemfs"), *words, "--help"]
    return subprocess.run(command, capture_output=True, text=True).stdout
