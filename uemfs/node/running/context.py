"""Adapting the caller's directory, environment, group and resource limits to this node."""

import errno
import os
import resource
from functools import lru_cache

from uemfs.model import limits
from uemfs.node.running.accounts import Account
from uemfs.node.shepherd.order import Order

# A Python that was built against glibc 2.12 refuses `rttime`, even by its number.
_RESOURCES = {
    name: number
    for name in limits.NAMES
    if (number := getattr(resource, f"RLIMIT_{name.upper()}", None)) is not None
}
# Those of a shepherd. Read on import, before the daemon raises its own.
_OWN = {name: resource.getrlimit(number) for name, number in _RESOURCES.items()}


def add_context(order: Order, account: Account) -> None:
    """Set its directory, variables, group and resource limits."""
    overrides, chosen = order.overrides, order.directory
    order.directory = os.path.join(account.home, chosen) if chosen else account.home
    given = account.login_environment if order.is_login else order.environment
    variables = dict(given)
    if variables.get("PWD", order.directory) != order.directory:  # make, among others, believes it
        if chosen and "PWD" not in overrides:
            order.logical_directory = variables["PWD"]
        variables["PWD"] = order.directory
    _name_this_host(variables)
    order.credentials = _with_group(account, variables.pop("UEM_CALLER_GID", ""))
    order.environment = variables | overrides
    order.environment.pop(limits.VARIABLE, None)
    order.rlimits = _changes(given.get(limits.VARIABLE, ""), overrides.get(limits.VARIABLE, ""))


def _name_this_host(variables: dict[str, str]) -> None:
    """zsh and tcsh have the host's name in HOST, but to conda and others it is something else."""
    names = variables.pop("UEM_CALLER_HOST", ""), variables.get("HOSTNAME", "")
    if (host := variables.get("HOST")) and any(host in (it, it.split(".")[0]) for it in names):
        variables["HOST"] = os.uname().nodename
    if "HOSTNAME" in variables:
        variables["HOSTNAME"] = os.uname().nodename


def _with_group(account: Account, gid: str) -> tuple[int, int, list[int]] | None:
    """The caller's group, as after `newgrp`, but only if the user is in it on this node."""
    if not account.credentials:
        return None
    uid, usual, groups = account.credentials
    return uid, int(gid) if gid in map(str, groups) else usual, groups


@lru_cache(maxsize=256)
def _changes(inherited: str, overrides: str) -> tuple[tuple[int, int], ...]:
    """Mostly there are none, and then a shepherd has nothing to do."""
    try:
        wanted = limits.parse(f"{inherited},{overrides}")
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None
    changes = []
    for name, value in wanted.items():
        if name not in _RESOURCES:
            continue
        soft, hard = (it % limits.UNLIMITED for it in _OWN[name])  # infinity is -1
        if (allowed := min(value, hard)) != soft:
            changes.append((_RESOURCES[name], allowed))
    return tuple(changes)
