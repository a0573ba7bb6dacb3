"""Starting a worker so that it imports what its caller would, and knowing when it has started."""

import os
import site
import sys
from collections.abc import Iterator, Mapping

from uemfs.client.caller import is_within
from uemfs.client.executor.same_host import OFFER
from uemfs.interpreter import BLOCK_SIGINT, UNBLOCK_SIGINT
from uemfs.model.placeholders import escaped

_READY = b"\0uemfs worker ready\0"  # what Python or a wrapper prints at its start comes before
# The caller's paths come last until the worker has what it needs itself. A node's uemfs may be
# 0.1.0, which has no `start`.
_START = (
    "import os, sys; own = sys.path[:]; sys.path += sys.argv[1:]; "
    "from uemfs.client.executor import worker; "
    "sys.path[:] = {path}; del sys.argv[1:]; "
    "worker.start({ready!r}, bytes.fromhex({mark!r})) if hasattr(worker, 'start') "
    "else (os.write(1, {ready!r}), worker.serve())"
)
_FLAGS = {"ignore_environment": "-E", "no_user_site": "-s", "no_site": "-S", "optimize": "-O"}


def command(python: str, mark: bytes = b"", python_path: str = "") -> list[str]:
    paths = _own_paths()
    flags = [flag for name, flag in _FLAGS.items() for _ in range(getattr(sys.flags, name))]
    path = "sys.argv[1:]"
    if python != sys.executable:  # which has libraries of its own
        installed = [sys.prefix, sys.base_prefix, sys.base_exec_prefix, site.getuserbase()]
        libraries = [os.path.join(it, lib) for it in installed for lib in ("lib", sys.platlibdir)]
        libraries += site.getsitepackages()
        paths, flags = [it for it in paths if not is_within(it, libraries)], []
        path += " + own"
    paths = [*map(os.path.abspath, filter(None, python_path.split(os.pathsep))), *paths]
    start = _START.format(path=path, ready=_READY, mark=mark.hex())
    return [
        python,
        BLOCK_SIGINT,
        "-P",
        *flags,
        "-c",
        f"{UNBLOCK_SIGINT}; {start}",
        *map(escaped, paths),
    ]


def settings(env: Mapping[str, str]) -> list[list[str]]:
    """Those that change the workers' environment from the caller's."""
    for name, value in env.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"the names and values of env must be strings: {name!r}: {value!r}")
        if not name or "=" in name:
            raise ValueError(f"{name!r} cannot be the name of an environment variable")
    return [["env", f"{name}={escaped(value)}"] for name, value in {**_path_now(), **env}.items()]


def _path_now() -> dict[str, str]:
    """A relative PYTHONPATH would name other directories, if the caller has changed its own."""
    given, paths = os.environ.get("PYTHONPATH", "").split(os.pathsep), _own_paths()
    kept = [it for it in given if os.path.isabs(it) or os.path.abspath(it) in paths]
    return {} if given in (kept, [""]) else {"PYTHONPATH": os.pathsep.join(kept)}


def await_ready(chunks: Iterator[bytes]) -> tuple[bytes, bytes, bytes]:
    """What was printed before a worker started, its offer, and any answers that have come."""
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if _READY in held[-len(chunk) - len(_READY) :]:
            break
    before, _, after = bytes(held).partition(_READY)
    banner, _, offer = before.partition(OFFER)
    return banner, offer, after


def _own_paths() -> list[str]:
    return [os.path.abspath(path) for path in sys.path if isinstance(path, str)]
