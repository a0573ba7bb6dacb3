"""Named queues, and the rules that put a job in one."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from uemfs.model.units import format_number
from uemfs.policies.hours import Hours


@dataclass(frozen=True)
class NamedQueue:
    name: str
    nodes: float = inf  # the most that one job may ask for
    time: float = inf  # seconds, likewise
    priority: int = 0
    hours: Hours | None = None  # when its jobs may start; None is always

    def admits(self, nodes: int, limit: float | None) -> bool:
        return nodes <= self.nodes and (limit is None or limit <= self.time)

    @property
    def limits(self) -> str:
        nodes = "any number of" if self.nodes == inf else self.nodes
        time = "any time" if self.time == inf else f"{format_number(self.time)}s"
        return f"{nodes} nodes, {time}" + (f", {self.hours.text}" if self.hours else "")

    def __str__(self) -> str:
        return f"{self.name} ({self.limits})"


UNNAMED = NamedQueue("")  # the only queue where none is configured


def route(
    queues: Mapping[str, NamedQueue], name: str, nodes: int, limit: float | None
) -> tuple[NamedQueue, float]:
    """A job's queue and its time limit, infinite if neither has one; or ValueError.

    With no name it goes to the tightest queue that admits it: the fewest nodes, then the
    shortest time, then the first configured.
    """
    if name and name.lower() not in queues:
        choices = f"choose from {', '.join(queues)}" if queues else "none is configured"
        raise ValueError(f"there is no queue {name!r}; {choices}")
    choice = [queues[name.lower()]] if name else list(queues.values()) or [UNNAMED]
    admitting = [queue for queue in choice if queue.admits(nodes, limit)]
    if not admitting:
        time = "" if limit is None else f" for {format_number(limit)}s"
        raise ValueError(
            f"{nodes} nodes{time} is beyond the limits of {', '.join(map(str, choice))}; "
            "ask for less"
        )
    queue = min(admitting, key=lambda queue: (queue.nodes, queue.time))
    return queue, queue.time if limit is None else limit
