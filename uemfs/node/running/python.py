"""`%{python}`: one word for an interpreter that has the daemon's uemfs, even under `-I`."""

import errno
import os
import site
import stat
import sys
from pathlib import Path

from uemfs.interpreter import added_paths


def provide_python(socket: Path) -> str:
    """The daemon's own, if that will do. Or else a virtual environment that names its paths.

    That lies beside the socket, where every user who has a job can reach it. It outlasts the
    daemon, as jobs do.
    """
    if not (paths := added_paths()):
        return sys.executable
    top = socket.absolute().with_name(f"{socket.name}.python")
    version = "python{}.{}{}".format(*sys.version_info[:2], "t" * ("t" in sys.abiflags))
    library = top / "lib" / version
    for directory in top, top / "bin", library.parent, library, library / "site-packages":
        make_own_directory(directory)
    real = os.path.realpath(sys.executable)
    settings = f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\n"
    _write(top / "pyvenv.cfg", settings)
    lines = [f"import sys; sys.path += {paths!a}"]
    lines += [f"import site; site.addsitedir({it!a})" for it in site.getsitepackages()]
    _write(library / "site-packages" / "uemfs.pth", "\n".join([*lines, ""]))
    python, draft = top / "bin" / "python", top / "bin" / "python.new"
    draft.unlink(missing_ok=True)
    draft.symlink_to(real)
    draft.replace(python)
    return str(python)


def make_own_directory(path: Path) -> None:
    """The socket may lie where others can write, and the daemon runs what this holds."""
    path.mkdir(0o755, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        cause = f"{path} is not a directory of this daemon's user; remove it, or move the socket"
        raise OSError(errno.EEXIST, cause)
    path.chmod(0o755)


def _write(path: Path, text: str) -> None:
    """In one step, for the sake of an earlier daemon's jobs."""
    draft = path.with_suffix(".new")
    draft.write_bytes(os.fsencode(text))
    draft.chmod(0o644)
    draft.replace(path)
