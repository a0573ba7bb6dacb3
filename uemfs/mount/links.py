"""Files that are shown as symbolic links, so that programs which walk the tree pass over them.

Opening `clone` makes a job, and the root's `events` never ends. Each leads to its own name after
a dot, which is not listed. Paths here begin with a slash.
"""

import stat

from uemfs.client.files import is_in_cwd

MODE = stat.S_IFLNK | 0o777


def is_link(path: str, mode: int) -> bool:
    """`mode` is the tree's, since a directory in a view can have any name."""
    return stat.S_ISREG(mode) and _is_linked(path)


def target(path: str) -> str:
    return "." + path.rpartition("/")[2]


def in_tree(path: str) -> str:
    directory, _, name = path.rpartition("/")
    link = f"{directory}/{name[1:]}"
    return link if name.startswith(".") and _is_linked(link) else path


def _is_linked(path: str) -> bool:
    return path == "/events" or (path.endswith("/clone") and not is_in_cwd(path))
