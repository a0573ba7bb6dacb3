"""The `policy/` files. Each registry has its own placement policy; the queue is the top's."""

import errno
from typing import TYPE_CHECKING

from uemfs.peer.mesh import Mesh, Origin
from uemfs.peer.messages.server import CommandPolicy, PolicyInfo
from uemfs.registry.hierarchy import Hierarchy
from uemfs.registry.placing.active_policy import ActivePolicy
from uemfs.registry.queue.discipline import ActiveDiscipline
from uemfs.registry.queue.service import JobQueue
from uemfs.registry.queue.tuning import Tuning

if TYPE_CHECKING:
    from uemfs.registry.providers.service import Providers


class Controls:
    def __init__(
        self,
        mesh: Mesh,
        hierarchy: Hierarchy,
        placement: ActivePolicy,
        queue: JobQueue,
        discipline: ActiveDiscipline,
        tuning: Tuning,
        providers: "Providers | None",
    ) -> None:
        self._providers = providers
        self._mesh, self._hierarchy, self._placement = mesh, hierarchy, placement
        self._queue, self._discipline, self._tuning = queue, discipline, tuning

    async def command(self, request: CommandPolicy, origin: Origin) -> None:
        command, parent = request.command, self._hierarchy.parent
        command.check("policy")
        if parent and (self._hierarchy.is_node or command.verb != "place"):
            return await self._mesh.call_over(parent, request, origin.caller)
        origin.caller.require_admin("change the policy")
        by, words = origin.caller.user or "an admin", command.words
        match command.verb:
            case "place":
                await self._placement.choose(words[0].lower())
            case "discipline":
                await self._discipline.choose(words[0], by)
            case "set":
                await self._discipline.set(_values(words), by)
            case "rollback":
                self._discipline.roll_back(by)
            case "tune":
                await self._tuning.set_goal(words)
        return self._queue.reconsider()

    async def info(self, request: PolicyInfo, origin: Origin) -> dict[str, str]:
        parent = self._hierarchy.parent
        info = await self._mesh.call_over(parent, request, origin.caller) if parent else {}
        if parent and self._hierarchy.is_node:  # a node's policy is its parent's
            return info
        placing = {"server": self._mesh.name, **self._placement.info()}
        if parent:
            return info | placing
        queue = {"queue_owner": self._mesh.name, "waiting": str(len(self._queue))}
        supply = self._providers.info() if self._providers else {}
        return placing | queue | self._tuning.info() | self._discipline.info() | supply


def _values(words: list[str]) -> dict[str, float]:
    values = {}
    for word in words:
        key, _, text = word.partition("=")
        if key in values:
            raise OSError(errno.EINVAL, f"{key} is given twice")
        try:
            values[key] = float(text)
        except ValueError:
            raise OSError(
                errno.EINVAL, f"{word!r} is not NAME=NUMBER, as in `set PATIENCE=1.5`"
            ) from None
    return values
