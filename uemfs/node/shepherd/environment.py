"""The variables that name directories, which may be on the disk of the caller's host."""

import os

from .order import Order

_SCRATCH = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
_RUNTIME = "XDG_RUNTIME_DIR"  # a login makes it, and removes it again


def fit_to_node(order: Order) -> None:
    """As the user, in the job's directory. It may block."""
    variables = order.environment
    for name in (*_SCRATCH, _RUNTIME):
        path = variables.get(name, "")
        is_missing = path.startswith("/") and not os.access(path, os.F_OK)
        if is_missing and (name == _RUNTIME or not _make(path)):
            del variables[name]  # programs then use their default
    if order.logical_directory.startswith("/") and _is_here(order.logical_directory):
        variables["PWD"] = order.logical_directory


def _make(path: str) -> bool:
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError:
        return False
    return True


def _is_here(path: str) -> bool:
    try:
        return os.path.samefile(path, ".")
    except OSError:
        return False
