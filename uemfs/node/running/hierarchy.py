"""Where this process is in the machine's cgroup hierarchies, and where its members go."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_DELEGATED = "UEM_CGROUP"


class CgroupLocation(NamedTuple):
    directory: Path
    top: Path  # where the hierarchy is mounted
    unified: bool  # cgroups v2
    is_own: bool = True  # this process is in it


def members_place(controller: str) -> CgroupLocation | None:
    """The cgroup that UEM_CGROUP names, or our own in a hierarchy that lacks it.

    systemd, for one, makes no cgroups in the cpuset hierarchy of v1.
    """
    place = own_place(controller)
    if place and (named := os.environ.get(_DELEGATED)):
        directory = place.top / named.lstrip("/")
        if directory != place.directory and os.path.isdir(directory):
            return place._replace(directory=directory, is_own=False)
    return place


def own_place(controller: str) -> CgroupLocation | None:
    """The hierarchy that has `controller`: one of v1 if there is such, or else that of v2."""
    try:
        memberships = os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines()
    except OSError:
        return None
    paths = {
        name: Path(path)
        for _, names, path in (line.split(":", 2) for line in memberships)
        for name in names.split(",")
    }
    unified = controller not in paths
    path = paths.get("" if unified else controller)
    for line in reversed(mounts):  # a later mount hides an earlier one
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2" if unified else kind == "cgroup" and controller in options:
            root, top = (Path(_unescape(field)) for field in fields[3:5])
            if path and path.is_relative_to(root) and ".." not in path.parts:
                directory = top / path.relative_to(root)
                if (directory / "cgroup.procs").exists():
                    return CgroupLocation(directory, top, unified)
    return None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
