"""The root's files for those who watch: `events`, `blocked` and `metrics`."""

import os
import time
from collections import Counter

from uemfs.model.tags import escape
from uemfs.ninep.files import Access, File, Handle
from uemfs.peer import link
from uemfs.peer.messages.registry import Cursor, GetNews
from uemfs.tree.visit import Visit


class Events(File):
    waits_for = "the next event"

    def __init__(self, visit: Visit) -> None:
        self._visit = visit

    async def open(self, access: Access) -> Handle:
        return _Listener(self._visit, (await self._visit.ask_top(GetNews())).cursor)


class _Listener(Handle):
    """Like a pipe, it has no offsets."""

    def __init__(self, visit: Visit, cursor: Cursor) -> None:
        self._visit, self._cursor = visit, cursor
        self._unread = bytearray()

    async def read(self, offset: int, count: int) -> bytes:
        while not self._unread:
            asked = self._cursor
            batch = await self._visit.ask_top(GetNews(asked))
            if self._cursor is asked:
                self._cursor = batch.cursor
                self._unread += b"".join(batch.lines)
        data = bytes(self._unread[:count])
        del self._unread[:count]
        return data


async def blocked(visit: Visit) -> str:
    """An admin sees everyone's requests, and others their own."""
    caller = visit.caller
    return "".join(
        escape(f"{it.age_s:.1f} {it.user} {it.action} /{it.path} waits for {it.waits_for}") + "\n"
        for it in visit.host.blocked()
        if it.path != link.PATH and (caller.admin or it.user == caller.user)
    )


async def metrics(visit: Visit) -> str:
    """Of this server's own jobs, and of the nodes at and beneath it."""
    index, home = visit.host.index, visit.host.home
    nodes = [index.records[name] for name in index.names_of("node")]
    up = [node for node in nodes if node.state != "down"]
    node_states = Counter(node.state for node in nodes)
    job_states = Counter(resident.job.state.state for resident in home.active.values())
    with open("/proc/self/statm") as statm:
        resident_bytes = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    families = [
        _family("uem_nodes", "Nodes.", "state", node_states, "up draining drained down"),
        _family(
            "uem_jobs", "Jobs of this home.", "state", job_states, "new queued running stopped"
        ),
    ]
    for counter, name in ("cpus", "cpus"), ("mem", "memory_bytes"), ("gpus", "gpus"):
        free = sum(node.free(counter) for node in up)
        counts = Counter(free=free, reserved=sum(node.total(counter) for node in up) - free)
        families.append(
            _family(f"uem_{name}", "On nodes not down.", "use", counts, "free reserved")
        )
    for name, kind, text, value in (
        ("process_resident_memory_bytes", "gauge", "Resident memory.", resident_bytes),
        ("process_open_fds", "gauge", "Open descriptors.", len(os.listdir("/proc/self/fd"))),
        ("process_cpu_seconds_total", "counter", "CPU time.", round(time.process_time(), 3)),
    ):
        families.append(f"# HELP {name} {text}\n# TYPE {name} {kind}\n{name} {value}\n")
    return "".join(families)


def _family(name: str, text: str, label: str, counts: Counter[str], values: str) -> str:
    samples = (f'{name}{{{label}="{value}"}} {counts[value]}\n' for value in values.split())
    return f"# HELP {name} {text}\n# TYPE {name} gauge\n{''.join(samples)}"
