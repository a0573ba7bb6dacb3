"""The files that the kernel knows by number, and the names that lead to them."""

import errno
import itertools
import stat
import threading
from dataclasses import dataclass, field

ROOT = 1

_Place = tuple[int, str]  # a directory's number, and a name in it


@dataclass(eq=False)
class Inode:
    number: int
    identity: tuple[int, bytes]
    place: _Place | None  # none once its name has gone
    lookups: int = 0
    fids: list[int] = field(default_factory=list)  # those that are open


class Inodes:
    def __init__(self) -> None:
        self._known = {ROOT: Inode(ROOT, (stat.S_IFDIR, b""), None)}
        self._named: dict[_Place, Inode] = {}
        self._numbers = itertools.count(ROOT + 1)
        self._lock = threading.Lock()

    def __getitem__(self, number: int) -> Inode:
        if inode := self._known.get(number):
            return inode
        raise OSError(errno.ESTALE, "the kernel has forgotten it")

    def names(self, number: int) -> list[str]:
        names = []
        with self._lock:
            while number != ROOT:
                if not (place := self[number].place):
                    raise OSError(errno.ENOENT, "it has been removed")
                number, name = place
                names.append(name)
        return names[::-1]

    def found(self, place: _Place, identity: tuple[int, bytes]) -> Inode:
        with self._lock:
            inode = self._named.get(place)
            if not inode or inode.identity != identity:
                self._detach(place)
                inode = self._named[place] = Inode(next(self._numbers), identity, place)
                self._known[inode.number] = inode
            inode.lookups += 1
            return inode

    def forget(self, number: int, lookups: int) -> None:
        with self._lock:
            if number != ROOT and (inode := self._known.get(number)):
                inode.lookups -= lookups
                if inode.lookups <= 0:
                    del self._known[number]
                    if inode.place:
                        self._detach(inode.place)

    def moved(self, old: _Place, new: _Place | None) -> None:
        with self._lock:
            inode = self._detach(old)
            if new:
                self._detach(new)
            if new and inode:
                self._named[new], inode.place = inode, new

    def _detach(self, place: _Place) -> Inode | None:
        if inode := self._named.pop(place, None):
            inode.place = None
        return inode
