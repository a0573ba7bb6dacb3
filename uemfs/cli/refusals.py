"""Errors that several commands raise."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from uemfs.client.caller import is_within, mount_points


@contextmanager
def refusals() -> Iterator[None]:
    """A ValueError over a file or an option becomes the command's error."""
    try:
        yield
    except ValueError as error:
        raise OSError(errno.EINVAL, str(error)) from None


def refuse_in_tree(*paths: str | os.PathLike[str] | None) -> None:
    """For files to be made, where the mount would give a bare errno. Its own files may be used."""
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
