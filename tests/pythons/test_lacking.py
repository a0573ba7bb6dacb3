"""What some Pythons lack, and what a job is told when the shepherd meets the unexpected."""

import re
import subprocess
import sys

import pytest

from tests.pythons.session import TOP

# Found by comparing conda-forge's builds of 3.11.0 and 3.15 with one against a new glibc.
LACKING = re.compile(
    r"\bos\.(O_PATH|O_TMPFILE|SEEK_DATA|SEEK_HOLE|P_PIDFD|RWF_|MFD_|copy_file_range|getrandom)"
    r"|\bos\.(memfd_create|pidfd_open)|\bsignal\.pidfd_|\bresource\.(prlimit|RLIMIT_RTTIME)"
    r"|\bfcntl\.F_([GS]ETPIPE_SZ|OFD_|SEAL|ADD_SEALS)|\btime\.CLOCK_(BOOTTIME|TAI)"
    r"|\bsocket\.TCP_(USER_TIMEOUT|NOTSENT_LOWAT|FASTOPEN)|\bselect\.EPOLLEXCLUSIVE"
)


def test_the_source_uses_none_of_it():
    files = [it for top in ("uemfs", "registry", "policies") for it in (TOP / top).rglob("*.py")]
    assert len(files) > 100
    assert [(it.name, use[0]) for it in files for use in LACKING.finditer(it.read_text())] == []


# A real runner, whose zygote has had one function replaced.
BROKEN = """
import asyncio, sys
from tests.node.members import Node
from uemfs.node.running import zygote

directory, module, name, kind = sys.argv[1:]
patch = f"import uemfs.node.shepherd.{module} as it; it.{name} = lambda *_: 1 / 0; "
zygote._MAIN = zygote._MAIN.replace("import uemfs", patch + "import uemfs")

async def main():
    async with Node(directory) as node:
        member = await (node.tasks("true") if kind == "tasks" else node.start("true"))
        outcome = await member.ended()
        print(outcome.state, outcome.reason)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("module", "name", "kind", "doing"),
    [
        ("process_tree", "make_cgroups", "job", "cannot set up the job"),
        ("program", "Program._spawn", "job", "cannot run 'true'"),
        ("time_limit", "Terminator.reap", "job", "its shepherd process broke"),
        ("engine.slot", "Slot.start", "tasks", "its task engine broke"),
    ],
)
def test_an_unexpected_exception_is_named(tmp_path, module, name, kind, doing):
    argv = [sys.executable, "-c", BROKEN, tmp_path, module, name, kind]
    said = subprocess.check_output(argv, cwd=TOP, text=True, timeout=60)
    cause = r"uemfs met an unexpected ZeroDivisionError at line \d+ of \w+\.py: division by zero"
    assert re.fullmatch(f"failed {doing}: {cause}\n", said)
