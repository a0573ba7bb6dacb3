"""`uem cert`."""

import argparse
import errno
import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from uemfs.cli.outputs import refuse_in_tree
from uemfs.cli.parser import Parser
from uemfs.peer.authority import AUTHORITY_DAYS, HOLDER_DAYS, Authority, Issued, holder
from uemfs.peer.identity import Role
from uemfs.peer.tls import Credentials

MAX_DAYS = 36500

_USUAL_SCOPE = {
    "registry": "default: '*', which is everyone but root",
    "node": "default: '*', which is everyone but root",
    "admin": "besides the admin, for a shared mount",
}


def cert(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    options.act(options)
    return 0


def _init(options: argparse.Namespace) -> None:
    refuse_in_tree(options.dir)
    if options.renew:
        print(Authority(options.dir).renew(options.days).path)
        _warn("now renew each certificate; until then it ends when it would have")
    else:
        print(Authority.create(options.dir, options.days).path)


def _issue(options: argparse.Namespace) -> None:
    if options.out and len(options.names) > 1:
        raise OSError(errno.EINVAL, "--out names one file, so it takes one NAME")
    refuse_in_tree(options.out)
    users = [user.strip() for user in options.users.split(",")] if options.users else None
    identities = [holder(options.role, name, users) for name in options.names]
    authority = Authority(options.dir)
    for identity in identities:
        earlier = None if users else authority.last_issued(identity, options.out)
        if earlier and options.renew:
            identity = earlier
        print(authority.issue(identity, options.out, options.days, replace=options.renew))
        if earlier and earlier != identity:
            _warn(f"the last one of {identity.name} was for other users; --renew would keep them")
    _warn(authority.warning())


def _warn(text: str) -> None:
    if text:
        print(f"uem cert: {text}", file=sys.stderr)


def _list(options: argparse.Namespace) -> None:
    authority = Authority(options.dir)
    _warn(authority.warning())
    records = [_describe(record) for record in authority.issued()]
    if options.json:
        print(json.dumps(records))
        return
    columns = ("serial", "role", "name", "users", "expires", "state")
    rows = [[column.upper() for column in columns]]
    rows += [[record[column] for column in columns] for record in records]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _describe(record: Issued) -> dict[str, str]:
    expired = record.expires < datetime.now(UTC)
    return {
        "serial": f"{record.serial:016x}",
        "role": record.identity.role,
        "name": record.identity.name,
        "users": ",".join(record.identity.users),
        "expires": f"{record.expires:%Y-%m-%d}",
        "state": "revoked" if record.revoked else "expired" if expired else "valid",
    }


def _revoke(options: argparse.Namespace) -> None:
    authority = Authority(options.dir)
    issued = authority.issued()
    authority.revoke([record.serial for text in options.names for record in _named(text, issued)])
    print(authority.revocations)
    _warn("copy this list to every host, beside its certificate")


def _named(text: str, issued: list[Issued]) -> list[Issued]:
    def is_meant(record: Issued) -> bool:
        name, role, _ = record.identity
        spelt = text.lower() if record.identity.is_server else text
        return spelt in (name, f"{role}:{name}") or text.lower() == f"{record.serial:016x}"

    found = list(filter(is_meant, issued))
    holders = sorted({f"{record.identity.role}:{record.identity.name}" for record in found})
    if not found:
        raise OSError(errno.ENOENT, f"no certificate is {text!r}; `uem cert list` shows them all")
    if len(holders) > 1:
        raise OSError(errno.EINVAL, f"{text!r} is ambiguous; say {' or '.join(holders)}")
    return found


def _show(options: argparse.Namespace) -> None:
    credentials = Credentials(options.file)
    name, role, users = credentials.identity
    print(f"name={name}\nrole={role}\nusers={','.join(users)}\ncluster={credentials.cluster}")
    print(f"expires={datetime.fromtimestamp(credentials.expires, UTC):%Y-%m-%d}")
    _warn(credentials.warning())


def _days(text: str) -> int:
    if not (text.isascii() and text.isdigit() and 1 <= int(text) <= MAX_DAYS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_DAYS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        "uem cert",
        "Keep a cluster's certificate authority. Each holder gets one file, which is"
        " all that it needs to join the cluster.",
        "uem cert init && uem cert registry head && uem cert node n1 n2",
        "ACTION ...",
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION", prog="uem cert")

    def action(usage: str, about: str, example: str, days: int = 0) -> Parser:
        name, _, operands = usage.partition(" ")
        example = f"uem cert {name} {example}"
        sub = actions.add_parser(name, about=about, example=example, operands=operands)
        if name != "show":
            place = "the authority's directory (default: ./certs)"
            sub.add_argument("--dir", type=Path, default=Path("certs"), help=place)
        if days:
            lifetime = "how long it is valid (default: %(default)s)"
            sub.add_argument("--days", type=_days, default=days, help=lifetime)
        return sub

    sub = action("init", "Make the authority.", "--dir certs", AUTHORITY_DAYS)
    sub.set_defaults(act=_init)
    sub.add_argument("--renew", action="store_true", help="make the one that exists last longer")
    for role in get_args(Role):
        sub = action(
            f"{role} NAME...", f"Issue {role} certificates.", "NAME --days 90", HOLDER_DAYS
        )
        sub.set_defaults(act=_issue, role=role, users=None)
        sub.add_argument("names", nargs="+", metavar="NAME")
        sub.add_argument("--out", type=Path, metavar="FILE", help=f"instead of DIR/{role}-NAME.pem")
        renewal = "replace the file if it exists, and keep the users of the last certificate"
        sub.add_argument("--renew", action="store_true", help=renewal)
        if role in _USUAL_SCOPE:
            scope = f"whom it may act for ({_USUAL_SCOPE[role]})"
            sub.add_argument("--users", metavar="USER,...", help=scope)
    sub = action("list", "List all that the authority has issued.", "--json")
    sub.set_defaults(act=_list)
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub = action("revoke WHICH...", "Add certificates to the revocation list.", "user:alice")
    sub.set_defaults(act=_revoke)
    sub.add_argument("names", nargs="+", metavar="WHICH", help="NAME, ROLE:NAME or a serial")
    sub = action("show FILE", "Check a holder's file, and say whose it is.", "certs/node-n1.pem")
    sub.set_defaults(act=_show)
    sub.add_argument("file", metavar="FILE")
    return parser
