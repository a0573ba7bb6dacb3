"""Mounts from /etc/fstab and `mount -t fuse.uemfs`, for which mount.fuse3 runs `uemfs`."""

import errno
import os
import pwd
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from uemfs.mount.daemon import MountOptions, serve

# mount(8) passes these on. No file in the tree is a program or a device, or has an access time.
_WITHOUT_EFFECT = frozenset(
    {"dev", "suid", "exec", "atime", "diratime", "relatime", "strictatime", "lazytime", "auto"}
    | {"async", "sync", "defaults", "fail", "_netdev", "user", "users", "owner", "group", "comment"}
)


def mount_in_background(
    source: str, directory: str, listed: str, complain: Callable[[OSError], None]
) -> bool:
    """Whether it has been mounted. A child serves it, until it is unmounted."""
    options = _options(source, listed)
    waiting, telling = os.pipe()
    if os.fork():
        os.close(telling)
        return bool(os.read(waiting, 1))

    def detach() -> None:
        os.chdir("/")
        with open(os.devnull, "r+b") as nothing:
            for stream in 0, 1, 2:  # or whoever reads mount(8)'s output would wait for ever
                os.dup2(nothing.fileno(), stream)
        os.write(telling, b"!")
        os.close(telling)

    os.close(waiting)
    os.setsid()
    try:
        serve(directory, options, detach)
    except OSError as error:
        complain(error)
        sys.exit(1)
    sys.exit(0)


def _options(source: str, listed: str) -> MountOptions:
    with suppress(KeyError):  # mount.fuse3 gives every user root's home
        os.environ["HOME"] = pwd.getpwuid(os.geteuid()).pw_dir
    options = MountOptions(*_address_and_path(source), source=source)
    for option in filter(None, listed.split(",")):
        key, _, value = option.partition("=")
        if option in ("ro", "rw"):
            options.is_read_only = option == "ro"
        elif option == "allow_other":
            options.allow_other = True
        elif key == "cert" and value:
            os.environ["UEM_CERT"] = os.path.abspath(value)
        elif key.removeprefix("no") not in _WITHOUT_EFFECT and not key.lower().startswith("x-"):
            known = "ro, rw, allow_other and cert=FILE"
            raise OSError(errno.EINVAL, f"there is no mount option {option!r}; uemfs has {known}")
    return options


def _address_and_path(source: str) -> tuple[str, str]:
    """`HOST:PORT/PATH`, or a socket's path and then the PATH."""
    if not source.startswith("/"):
        address, _, path = source.partition("/")
        if not address:
            raise OSError(errno.EINVAL, "name what to mount, as in head:7565/views/phys")
        return address.removesuffix(":"), path  # NFS has a colon there
    whole = Path(source)
    socket = next((it for it in reversed(whole.parents) if it.is_socket()), whole)
    return str(socket), str(whole.relative_to(socket))
