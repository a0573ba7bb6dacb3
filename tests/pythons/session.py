"""What a user does first, and everything that starts a Python of its own, in one `uem up`."""

import os
import re
import shlex
import subprocess
import tempfile
import textwrap
from pathlib import Path

from harness import images
from harness.cluster import README_OPTIONS
from harness.needs import need_fuse

TOP = Path(__file__).parents[2]
TIMEOUT_S = 300

_EXECUTOR = """
import uemfs
with uemfs.Executor(on="num=2/cpus=1") as pool:
    print(list(pool.map(lambda it: it * it, range(4))))
"""
# A job's environment and directory, in which a helper that listened to either would fail.
_ASTRAY = "export HOME=/ PYTHONUSERBASE=/ PYTHONPATH=$PWD/site"
_CTL = """
ctl() {
    id=$(cat "$UEM_ROOT/cloud/clone")
    for line; do echo "$line" > "$UEM_ROOT/$id/ctl"; done
}
"""
_STRAY_SETTINGS = '"env HOME=/ PYTHONUSERBASE=/ PYTHONPATH=$PWD/astray/site" "dir $PWD/astray"'

# The command, and all that it prints.
STEPS = {
    "session": ("uem run -- sh -c 'test $(ps -o sid= $$) = $$ && echo leads'", "leads\n"),
    "terms": ("uem run --on 'name~^d$' -- printenv UEM_NODE", "d\n"),
    "map": ("seq 3 | uem map -k 'echo $(({} * 2))'", "2\n4\n6\n"),
    "half a command": (
        r"printf 'echo whole\necho half \\\n' | uem map 2> /dev/null || echo $?",
        "whole\n1\n",
    ),
    "cert": ("uem cert init --dir certs > /dev/null && uem cert user ann --dir certs", None),
    "Executor": (f'"$PYTHON" -c {shlex.quote(_EXECUTOR)}', "[0, 1, 4, 9]\n"),
    "push": ("uem push --on num=2 -c 'seq 1000 |<[2] sed s/$/x/ >| wc -l'", "1000\n"),
    "push astray": (
        f"""uem push -c 'cd astray; {_ASTRAY}; seq 9 |<[2] cat >| wc -l'""",
        "9\n",
    ),
    "export": (
        "uem run --export -- sh -c 'cp given made; findmnt -no FSTYPE .'; cat made",
        "fuse.uemfs-export\ntext\n",
    ),
    "export by the mount": (
        'ctl "export ." "exec cat given"; cat "$UEM_ROOT/$id"/{stdout,wait}',
        "text\n0\n",
    ),
    "stage": (
        "uem run --with given -- sh -c 'cat given; echo other > given'; cat given",
        "text\ntext\n",
    ),
    "boot": (
        f'ctl {_STRAY_SETTINGS} "stdin $PWD/given" "boot $PWD/tiny.img"; cat "$UEM_ROOT/$id/wait"',
        "0\n",
    ),
    "%{python}": (
        "uem run -- env -i '%{python}' -c 'import msgspec, uemfs.cli; print(uemfs.__name__)'",
        "uemfs\n",
    ),
}


def readme_steps():
    blocks = re.findall(
        r"^```(sh|python)\n(.*?)^```$", (TOP / "README.md").read_text(), re.M | re.S
    )
    assert blocks
    texts = (it if kind == "sh" else f'"$PYTHON" -c {shlex.quote(it)}' for kind, it in blocks)
    return {f"README {number}": (text, None) for number, text in enumerate(texts, 1)}


def check(uem, python, variables, steps=None):
    """`uem` is the words of that command. It has no environment but PATH and `variables`."""
    need_fuse()
    steps = steps or readme_steps() | STEPS
    with tempfile.TemporaryDirectory() as name:
        work, notes = Path(name, "work"), Path(name, "notes")
        _prepare(work, notes)
        script = [_CTL]
        for number, (command, _) in enumerate(steps.values()):
            script += [f"(set -e\n{command}\n) > {notes}/{number} 2>&1 < /dev/null"]
            script += [f"echo $? > {notes}/{number}.status"]
        up = [*uem, "up", "--dir", f"{name}/cluster", *README_OPTIONS]
        environment = {"PATH": os.defpath, "PYTHON": str(python), "HOME": name} | variables
        argv = ["timeout", str(TIMEOUT_S), *up, "--", "bash", "-c", "\n".join(script)]
        done = subprocess.run(
            argv,
            cwd=work,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        logs = "".join(it.read_text() for it in Path(name).glob("cluster/**/*log") if it.is_file())
        for number, (step, (_, wanted)) in enumerate(steps.items()):
            status, output = notes / f"{number}.status", notes / str(number)
            printed = output.read_text() if output.exists() else ""
            report = f"{step}:\n{textwrap.indent(printed, '  ')}\n{done.stderr}{logs[-3000:]}"
            assert status.exists() and status.read_text() == "0\n", report
            assert printed == wanted or (wanted is None and "Traceback" not in printed), report
        assert done.returncode == 0, done.stderr
        assert logs and not re.search(r"Traceback|\wWarning", logs + done.stderr), (
            logs + done.stderr
        )


def _prepare(work, notes):
    for directory in work, notes, work / "astray", work / "astray/site":
        directory.mkdir()
    (work / "given").write_text("text\n")
    images.tiny(work / "tiny.img")
    # The `uem` that a push script calls is the user's own, and may listen.
    stray = "import os; 'UEM_JOB' in os.environ and os._exit(99)"
    for module in "site/sitecustomize.py", "uemfs.py":
        (work / "astray" / module).write_text(stray)
