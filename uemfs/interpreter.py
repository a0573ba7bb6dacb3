"""Starting another Python that finds the uemfs and the libraries of this one.

A new interpreter finds by itself only what lies in its own prefix. The rest came to us by
`pip install --user`, by PYTHONPATH or by a wrapper, and these depend on an environment that a
job, another host or a changed directory does not share.

As a program, `interpreter.py PATHS MODULE [ARG...]` is `python -m` with those paths added.
"""

import os
import site
import sys

# From its start until our code runs, Python answers SIGINT with a traceback. A node starts a
# Python whose first option is this one with SIGINT blocked (see node/shepherd/programs.py).
# The statement then lets the signal through, and one that came meanwhile ends the process.
BLOCK_SIGINT = "-Xuemfs-block-sigint"
UNBLOCK_SIGINT = (
    "import _signal as s; s.signal(2, s.SIG_DFL); s.pthread_sigmask(s.SIG_UNBLOCK, [2])"
)


def command(module: str) -> list[str]:
    """`python -m MODULE`, from any directory and in any environment."""
    if paths := added_paths():
        return [sys.executable, "-P", __file__, os.pathsep.join(paths), module]
    return [sys.executable, "-P", "-m", module]


def added_paths() -> list[str]:
    """Where we import from, and `python -I` would not."""
    paths, main = list(sys.path), sys.modules["__main__"]
    if not sys.flags.safe_path:  # so Python has put the script's directory or the current one first
        script = os.path.realpath(getattr(main, "__file__", ""))
        if paths[:1] == [os.path.dirname(script)] or getattr(main, "__spec__", None):
            del paths[0]
    paths.append(os.path.dirname(os.path.dirname(__file__)))
    own = _own_paths()
    wanted = (os.path.abspath(it) for it in paths if it and isinstance(it, str))
    return [it for it in dict.fromkeys(wanted) if it not in own and os.path.exists(it)]


def _standard_library() -> list[str]:
    compiled = (it for it in sys.path if os.path.basename(it) == "lib-dynload")
    return [os.path.dirname(os.__file__), *compiled]


def _own_paths() -> set[str]:
    own = set(_standard_library())
    for directory in filter(os.path.isdir, site.getsitepackages()):
        own.add(directory)
        for name in os.listdir(directory):
            if name.endswith(".pth") and os.access(path := f"{directory}/{name}", os.R_OK):
                with open(path, "rb") as lines:
                    own.update(os.path.join(directory, os.fsdecode(it.strip())) for it in lines)
    return set(map(os.path.abspath, own))


def _run(paths: str, module: str) -> None:
    import runpy

    sys.path[:] = dict.fromkeys([*_standard_library(), *paths.split(os.pathsep), *sys.path])
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(sys.argv.pop(1), sys.argv.pop(1))
