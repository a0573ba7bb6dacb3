"""Finding a command's verb, and saying where it belongs if it was written to the wrong ctl."""

import difflib
import errno
from typing import Any

from uemfs.model.commands import Command
from uemfs.verbs.job import JOB_VERBS
from uemfs.verbs.policy import POLICY_VERBS
from uemfs.verbs.server import NODE_VERBS, SERVER_VERBS
from uemfs.verbs.verb import Verb

TABLES: dict[str, dict[str, Verb[Any]]] = {
    "job": JOB_VERBS,
    "node": NODE_VERBS,
    "server": SERVER_VERBS,
    "policy": POLICY_VERBS,
}
_PATHS = {"job": "proc/ID/ctl", "node": "nodes/NAME/ctl", "server": "ctl", "policy": "policy/ctl"}


def find_verb(command: Command, *kinds: str) -> Verb[Any]:
    """Raises EINVAL unless one of those kinds of ctl has the verb and the arguments fit it."""
    for kind in kinds:
        if verb := TABLES[kind].get(command.verb):
            verb.check_usage(command)
            return verb
    raise OSError(errno.EINVAL, _why_unknown(command.verb[:40], kinds))


def _why_unknown(name: str, kinds: tuple[str, ...]) -> str:
    if others := [kind for kind, table in TABLES.items() if name in table]:
        return (
            f"{name!r} is for the ctl of a {' or '.join(others)}, not for this one;"
            f" write it to {' or '.join(_PATHS[kind] for kind in others)}"
        )
    known = list(dict.fromkeys(it for kind in kinds for it in TABLES[kind]))
    program = " A program is started with `exec PROGRAM ARG...`" if "job" in kinds else ""
    for guess in difflib.get_close_matches(name, known, 1):
        return f"unknown verb {name!r}; did you mean {guess!r}?{program}"
    return f"unknown verb {name!r}; this ctl knows {', '.join(known)}.{program}"
