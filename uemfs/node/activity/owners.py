"""Finding the processes of each member, with cgroups or without.

A shepherd carries its member's mark and is a subreaper, so a member is all that descends from it.
"""

import os
from collections.abc import Collection

from uemfs.node.activity import procfs
from uemfs.node.shepherd.system import mark_of

_KERNEL_THREADS_PARENT = 2


class ProcessOwners:
    """Blocks. Each process is looked up once, so a count costs little more than listing /proc."""

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}  # a pid that is used again has another
        self._parents: dict[int, int] = {}
        self._shepherds: dict[int, int] = {}  # by mark

    def take(self, marks: Collection[int]) -> dict[int, list[int]]:
        """For each mark, the shepherd and then its descendants, parents first."""
        self._refresh()
        known = self._shepherds.items()
        self._shepherds = {it: pid for it, pid in known if it in marks and pid in self._parents}
        children: dict[int, list[int]] = {}
        for pid, parent in self._parents.items():
            children.setdefault(parent, []).append(pid)
        if len(self._shepherds) < len(marks):
            self._find_shepherds(marks, children)
        return {mark: _tree(pid, children) for mark, pid in self._shepherds.items()}

    def _refresh(self) -> None:
        with os.scandir("/proc") as entries:
            inodes = {int(it.name): it.inode() for it in entries if it.name.isdigit()}
        same = {pid for pid, _ in inodes.items() & self._inodes.items()}
        parents = self._parents.items()  # an orphan has a new one
        kept = {pid: it for pid, it in parents if pid in same and (it in same or not it)}
        for pid in inodes.keys() - kept.keys():
            if stat := procfs.stat(f"/proc/{pid}"):
                kept[pid] = stat.parent
        self._inodes, self._parents = inodes, kept

    def _find_shepherds(self, marks: Collection[int], children: dict[int, list[int]]) -> None:
        """Search from the top: the highest process that carries a mark is the shepherd."""
        known = set(self._shepherds.values())
        open_ = [pid for pid, parent in self._parents.items() if parent not in self._parents]
        for pid in open_:
            if pid in known or (pid == _KERNEL_THREADS_PARENT and not self._parents[pid]):
                continue
            if (mark := mark_of(pid)) in marks:
                self._shepherds.setdefault(mark, pid)
            else:
                open_ += children.get(pid, ())


def _tree(pid: int, children: dict[int, list[int]]) -> list[int]:
    found = [pid]
    for each in found:
        found += children.pop(each, ())
    return found
