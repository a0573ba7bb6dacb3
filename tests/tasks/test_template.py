"""The lines that `uem map` makes, as the real shell runs them."""

import shlex
import subprocess

import pytest

from uemfs.cli.map.inputs import inputs_in
from uemfs.cli.map.progress import describe
from uemfs.cli.map.template import Template
from uemfs.model.tasklist import MAX_COMMAND_BYTES

NAMES = [b"a  b", b"it's", b'"q"', b"$(touch x)", b"`touch x`", b"n\nl\n", b"\\n*", b"\xff{}\r"]


def output(command, inputs, directory, batch=1):
    tasks = Template([it.encode() for it in command], batch).tasks(inputs, last=True)
    lines = [task.line for task in tasks]
    assert not any(b"\n" in line for line in lines)
    return b"".join(subprocess.check_output([b"sh", b"-c", it], cwd=directory) for it in lines)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "command",
    [
        "printf '<%s>'",
        "printf '<%s>' {}",
        """'printf "<%s>" {} | cat'""",
        """'printf "<%s>"'""",
        """sh -c 'printf "<%s>" {}'""",
        """bash -ec 'printf "<%s>" "{}"'""",
        """env sh -c "printf '<%s>' '{}'" """,
        """sh -c 'printf %s "$(printf "<%s>" {})"'""",
        """sh -c 'printf "<%s>" "$@"' sh {}""",
    ],
)
def test_odd_names_stay_data(command, batch, tmp_path):
    printed = output(shlex.split(command), NAMES, tmp_path, batch)
    assert printed == b"".join(b"<%s>" % name for name in NAMES)
    assert not list(tmp_path.iterdir())


def test_parts_of_a_path(tmp_path):
    printed = output(["echo", "{.}.png", "{/}", "{//}", "{/.}"], [b"in/a.b.jpg"], tmp_path)
    assert printed == b"in/a.b.png a.b.jpg in a.b\n"


def test_a_batch_that_is_too_long_is_split():
    lines = Template([b"wc"], 4).tasks([b"x" * (MAX_COMMAND_BYTES // 3)] * 4)
    assert [len(task.line.split()) for task in lines] == [3, 3]


def test_lines_as_windows_saves_them():
    chunks = [b"\xef\xbb\xbfa\r", b"\n\r\n b", b" \r\nlast"]
    assert [it for some in inputs_in(chunks, b"\n") for it in some] == [b"a", b" b ", b"last"]


def test_the_bar_gives_the_rate_and_the_time_left():
    bar = "[######------------------]"
    assert describe(50, 2, 200, True, 20) == f"{bar} 50/200, 2 failed, 2.5/s, 0:01:00 left"
    assert describe(50, 0, 200, False, 20) == f"{bar} 50/200+, 2.5/s"
