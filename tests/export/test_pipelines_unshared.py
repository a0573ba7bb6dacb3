"""Pipelines on nodes that have neither the caller's directory nor its Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cluster import finish

ROOT = Path(__file__).parents[2]
TEXT = "".join(path.read_text() for path in sorted(ROOT.glob("docs/**/*.md")))
WORDS = r"tr -cs A-Za-z '\n' | grep . || true"
C = {"LC_ALL": "C"}


@pytest.fixture
def python(site, here):
    """Run the caller's own Python, on its host."""
    (here.parent / "python").symlink_to(sys.prefix)
    hidden = here.parent / "python" / os.path.relpath(sys.executable, sys.prefix)
    (temporary := site.scratch / here.parent.name).mkdir()
    environment = site.caller_environment | C | {"TMPDIR": str(temporary)}

    def run(*arguments, input="", status=0):
        argv = site.caller.command([str(hidden), *arguments])
        return finish(site.spawn(*argv, cwd=here, env=environment), status, input)

    yield run
    assert not any(temporary.iterdir())


@pytest.mark.parametrize("text", [TEXT, "", "no newline at the end"], ids=["docs", "empty", "cut"])
def test_word_frequencies_equal_the_local_pipelines(python, text):
    spread = f"dd bs=4093 status=none |<[3] {WORDS} >|<[4] sort | uniq -c >| sort -rn"
    local = f"{{ {WORDS}; }} | sort | uniq -c | sort -rn"
    expected = subprocess.check_output(local, shell=True, input=text, text=True, env=os.environ | C)
    assert python("-m", "uemfs", "push", "-c", spread, input=text).stdout == expected
    assert bool(expected) == bool(text)


def test_the_callers_files_need_export_and_none_is_lost_without(python, here):
    (here / "in").write_text("b\na\n")
    push = "-m", "uemfs", "push", "--on=num=2", "-c", "cat in | sort > out"
    said = python(*push, status=1).stderr
    assert re.search(rf"an empty directory, since n\d cannot enter {here} .*--export", said)
    (kept,) = map(Path, re.findall(r"the stages' files are in (\S+),", said))
    (kept / "out").unlink()
    kept.rmdir()
    python(*push, "--export")
    assert (here / "out").read_text() == "a\nb\n"


def test_the_simulators_start_a_tracer_only_on_demand(python, here):
    shutil.copy(ROOT / "examples/simulators.py", here)
    sound, damaged = (
        python("simulators.py", "--ticks=20", f"--damage={tick}").stdout for tick in (99, 15)
    )
    assert len(set(re.findall(r"machine \d on (\w+) ends", sound))) == 3
    assert "tracer" not in sound
    assert re.search(
        r"tracer root\.\d+ saw 9 frames\nthe frame of machine 2 in tick 15 is", damaged
    )
    assert not set(re.findall(r"state \w+", sound)) & set(re.findall(r"state \w+", damaged))
