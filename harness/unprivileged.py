"""Running this uemfs as a user without root, in namespaces that root has made for the purpose."""

import pwd
import shlex
import stat
import sys
from pathlib import Path

import uemfs

USER = "nobody"


def exposing_script() -> str:
    """Shell lines, for a private mount namespace, that let any user run this interpreter.

    It and the project may lie in a closed home directory. In that namespace the home is
    covered by an open one that holds nothing else.
    """
    needed = {Path(it).resolve() for it in (sys.prefix, sys.base_prefix, uemfs.__path__[0] + "/..")}
    hidden: dict[Path, list[Path]] = {}
    for path in sorted(needed):
        closed = (it for it in reversed(path.parents) if not it.stat().st_mode & stat.S_IXOTH)
        if home := next(closed, None):
            hidden.setdefault(home, []).append(path)
    lines = []
    for home, paths in hidden.items():
        lines.append('cover=$(mktemp -d); mount -t tmpfs -o mode=755 none "$cover"')
        for path in paths:
            place = '"$cover"/' + shlex.quote(str(path.relative_to(home)))
            lines.append(
                f"(umask 022; mkdir -p {place}); mount --rbind {shlex.quote(str(path))} {place}"
            )
        lines.append(f'mount --move "$cover" {shlex.quote(str(home))}; rmdir "$cover"')
    return "".join(f"{line}\n" for line in lines)


def dropping_root() -> list[str]:
    """Words to put before a command."""
    user = pwd.getpwnam(USER)
    return ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"]
