"""The files and directories that commands make."""

import errno
import os

from uemfs.client.caller import is_within, mount_points


def refuse_in_tree(*paths: str | os.PathLike[str] | None) -> None:
    """The mount would answer with a bare errno. Its own files, such as a `stdin`, are let pass."""
    for path in filter(None, paths):
        if path == "-" or os.path.isfile(path):
            continue
        if is_within(os.path.realpath(path), mount_points()):
            raise OSError(
                errno.EPERM,
                "files cannot be made in the cluster's tree; name a path outside the mount,"
                " or `cd` out of it",
                os.fspath(path),
            )
