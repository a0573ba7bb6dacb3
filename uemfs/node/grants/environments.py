"""The environments that homes have sent lately, so that they need only send the digest again."""

import os
from typing import NamedTuple

from msgspec.structs import replace

from uemfs.model.events import Inherited, Variables
from uemfs.node.gpus import GPU_VARIABLES

MOST_BYTES = 8 << 20
_BYTES_PER_VARIABLE = 300  # besides its text, in both forms


class _Environment(NamedTuple):
    variables: Variables
    decoded: dict[str, str]
    size: int


class EnvironmentCache:
    """Each user's are apart, since nothing checks that a digest is true."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, bytes], _Environment] = {}  # the least recently used first
        self._bytes = 0

    def complete(self, user: str, inherited: Inherited) -> Inherited | None:
        """With its environment. None if that is needed and not known."""
        if not inherited.digest:
            return inherited
        key, given = (user, inherited.digest), inherited.environment
        if known := self._known.pop(key, None):
            self._bytes -= known.size
        if given is not None:
            text = sum(len(name) + len(value) for name, value in given.items())
            size = 2 * text + _BYTES_PER_VARIABLE * (len(given) + 1)
            known = _Environment(given, _decoded(given), size)
        if not known:
            return None
        while self._known and self._bytes + known.size > MOST_BYTES:
            self._bytes -= self._known.pop(next(iter(self._known))).size
        self._known[key] = known
        self._bytes += known.size
        return replace(inherited, environment=known.variables)

    def decoded(self, user: str, inherited: Inherited) -> dict[str, str]:
        """As text, and without the variables that name the GPUs of the caller's host."""
        known = self._known.get((user, inherited.digest))
        if known and known.variables is inherited.environment:
            return known.decoded.copy()
        return _decoded(inherited.environment or {})


def _decoded(variables: Variables) -> dict[str, str]:
    decoded = {os.fsdecode(key): os.fsdecode(value) for key, value in variables.items()}
    for name in GPU_VARIABLES:
        decoded.pop(name, None)
    return decoded
