"""`uem cert`."""

import errno
import json
import sys
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import get_args

from uemfs.cli.parser import Option, Options, UemCommand, one_of, whole
from uemfs.cli.refusals import refuse_in_tree
from uemfs.model.query import parse
from uemfs.model.terms import has_operator
from uemfs.ninep.attach_name import names_in
from uemfs.peer.authority import AUTHORITY_DAYS, HOLDER_DAYS, Authority, Issued, holder
from uemfs.peer.identity import Identity, Role
from uemfs.peer.tls import Credentials

MAX_DAYS = 36500

_DIR = Option("--dir DIR", "the authority's directory (default: ./certs)", Path, default="certs")
_USUAL_SCOPE = {
    "registry": "default: '*', which is everyone but root",
    "node": "default: '*', which is everyone but root",
    "admin": "besides the admin, for a shared mount",
}
_PARTS = "nodes", "proc", "views", "cloud", "wait", "queue"


def _part(text: str) -> str:
    try:
        names = names_in(text)
        parse(tuple(filter(has_operator, names)))
    except OSError as error:
        raise ValueError(error.strerror) from None
    if not text or not text.isprintable() or "..." in names:
        raise ValueError("give a directory of the tree, such as views/phys/root/rack1")
    if names and names[0].lower() not in _PARTS:
        raise ValueError(f"{text!r} is not / and does not begin with one of {', '.join(_PARTS)}")
    return "/" + "/".join(names)


_CONFINING = [
    Option("--path PATH", "confine it to this part of the tree, where it can start no work", _part),
    Option("--read-only", "let it only read"),
]


def _days(default: int) -> Option:
    meaning = f"how long it is valid (default: {default})"
    return Option("--days DAYS", meaning, whole(1, MAX_DAYS), default=default)


@UemCommand(
    "cert init",
    "Make the authority.",
    [_DIR, _days(AUTHORITY_DAYS), Option("--renew", "make the one that exists last longer")],
    "uem cert init --dir certs",
).does
def _init(options: Options) -> int:
    refuse_in_tree(options.dir)
    if options.renew:
        print(Authority(options.dir).renew(options.days).path)
        _warn("now renew each certificate; until then it ends when it would have")
    else:
        print(Authority.create(options.dir, options.days).path)
    return 0


def _issuing(role: Role) -> UemCommand:
    options = [
        _DIR,
        _days(HOLDER_DAYS),
        Option("--out FILE", f"instead of DIR/{role}-NAME.pem", Path),
        Option("--renew", "replace the file if it exists, and keep the last certificate's scope"),
        *(_CONFINING if role in ("user", "admin") else ()),
    ]
    if role in _USUAL_SCOPE:
        options.append(Option("--users USER,...", f"whom it may act for ({_USUAL_SCOPE[role]})"))
    about, example = f"Issue {role} certificates.", f"uem cert {role} NAME --days 90"
    return UemCommand(f"cert {role} NAME...", about, options, example).does(partial(_issue, role))


def _issue(role: Role, options: Options, *names: str) -> int:
    if options.out and len(names) > 1:
        raise OSError(errno.EINVAL, "--out names one file, so it takes one NAME")
    refuse_in_tree(options.out)
    listed = getattr(options, "users", None)
    users = [user.strip() for user in listed.split(",")] if listed else None
    identities = [holder(role, name, users) for name in names]
    authority = Authority(options.dir)
    for identity in identities:
        earlier = authority.last_issued(identity, options.out)
        if earlier and options.renew:
            _require_clear_renewal(authority, identity, options)
            identity = earlier._replace(users=identity.users) if users else earlier
        identity = _confined(identity, options)
        print(authority.issue(identity, options.out, options.days, replace=options.renew))
        if earlier and not users and earlier.users != identity.users:
            _warn(f"the last one of {identity.name} was for other users; --renew would keep them")
    _warn(authority.warning())
    return 0


def _require_clear_renewal(authority: Authority, identity: Identity, options: Options) -> None:
    """With no file to go by, it might give the holder of a confined certificate a wider one."""
    file = options.out or authority.path_for(identity)
    if file.exists():
        return
    own = (it.identity for it in authority.issued() if it.identity[:2] == identity[:2])
    if len({(it.path, it.is_read_only) for it in own}) > 1:
        fault = f"there is no {file} to renew, and {identity.name}'s certificates differ in scope"
        raise OSError(errno.ENOENT, f"{fault}; issue it anew, without --renew")


def _confined(identity: Identity, options: Options) -> Identity:
    is_read_only = identity.is_read_only or getattr(options, "read_only", False)
    path = getattr(options, "path", None) or identity.path or "/" * is_read_only
    return identity._replace(path=path, is_read_only=is_read_only)


def _confinement(identity: Identity) -> dict[str, str]:
    access = "read" if identity.is_read_only else "write"
    return {"path": identity.path, "access": access} if identity.path else {}


def _warn(text: str) -> None:
    if text:
        print(f"uem cert: {text}", file=sys.stderr)


@UemCommand(
    "cert list",
    "List all that the authority has issued.",
    [_DIR, Option("--json", "print JSON")],
    "uem cert list --json",
).does
def _list(options: Options) -> int:
    authority = Authority(options.dir)
    _warn(authority.warning())
    records = [_describe(record) for record in authority.issued()]
    if options.json:
        print(json.dumps(records))
        return 0
    columns = ["serial", "role", "name", "users", "expires", "state"]
    columns += ["access", "path"] * any("path" in record for record in records)
    rows = [[column.upper() for column in columns]]
    rows += [[record.get(column, "") for column in columns] for record in records]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _describe(record: Issued) -> dict[str, str]:
    expired = record.expires < datetime.now(UTC)
    return {
        "serial": f"{record.serial:016x}",
        "role": record.identity.role,
        "name": record.identity.name,
        "users": ",".join(record.identity.users),
        "expires": f"{record.expires:%Y-%m-%d}",
        "state": "revoked" if record.revoked else "expired" if expired else "valid",
        **_confinement(record.identity),
    }


@UemCommand(
    "cert revoke WHICH...",
    "Add certificates to the revocation list.",
    [_DIR],
    "uem cert revoke user:alice",
    operand_help={"WHICH": "NAME, ROLE:NAME or a serial"},
).does
def _revoke(options: Options, *names: str) -> int:
    authority = Authority(options.dir)
    issued = authority.issued()
    authority.revoke([record.serial for text in names for record in _named(text, issued)])
    print(authority.revocations)
    _warn("copy this list to every host, beside its certificate")
    return 0


def _named(text: str, issued: list[Issued]) -> list[Issued]:
    def is_meant(record: Issued) -> bool:
        name, role = record.identity[:2]
        spelt = text.lower() if record.identity.is_server else text
        return spelt in (name, f"{role}:{name}") or text.lower() == f"{record.serial:016x}"

    found = list(filter(is_meant, issued))
    holders = sorted({f"{record.identity.role}:{record.identity.name}" for record in found})
    if not found:
        raise OSError(errno.ENOENT, f"no certificate is {text!r}; `uem cert list` shows them all")
    if len(holders) > 1:
        raise OSError(errno.EINVAL, f"{text!r} is ambiguous; say {' or '.join(holders)}")
    return found


@UemCommand(
    "cert show FILE",
    "Check a holder's file, and say whose it is.",
    [],
    "uem cert show certs/node-n1.pem",
).does
def _show(_: Options, file: str) -> int:
    credentials = Credentials(file)
    name, role, users = credentials.identity[:3]
    print(f"name={name}\nrole={role}\nusers={','.join(users)}\ncluster={credentials.cluster}")
    print(f"expires={datetime.fromtimestamp(credentials.expires, UTC):%Y-%m-%d}")
    for key, value in _confinement(credentials.identity).items():
        print(f"{key}={value}")
    _warn(credentials.warning())
    return 0


_ACTIONS = {
    action.name.split()[-1]: action
    for action in (_init, *map(_issuing, get_args(Role)), _list, _revoke, _show)
}


@UemCommand(
    "cert COMMAND [ARG...]",
    "Keep a cluster's certificate authority. Each holder gets one file, which is"
    " all that it needs to join the cluster.",
    [],
    "uem cert init && uem cert registry head && uem cert node n1 n2",
    subcommands={name: action.about for name, action in _ACTIONS.items()},
    load=_ACTIONS.__getitem__,
).does
def cert(_: Options, action: str, *words: str) -> int:
    return _ACTIONS[one_of("COMMAND", action, _ACTIONS)](list(words))
