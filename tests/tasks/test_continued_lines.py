"""Commands that go on in the next line of a task list."""

import random
import subprocess

import pytest

from uemfs.model.tasklist import MAX_COMMAND_BYTES, check, commands_in, cut_into_blocks

WRITTEN = [
    "echo a \\\n  --flag b",
    "echo a\\\nb\\\n\\\nc",
    "echo a \\\n",
    "echo two \\\\",
    "echo three \\\\\\\nmore",
    "echo a # no more \\",
    "# nor here \\",
    "echo a#b \\\n c",
    "echo '#' \" #\" \\\n c",
    'echo "a #\\\n b"',
    "echo $'it\\'s #' \\\n c",
    "true &&\n\n  # why\n  echo b",
    "false || # why \\\n  echo b",
    "echo a |\n  cat |&\n  cat",
    "echo a \\|",
    "echo a # |",
    "echo '|' '\r' \"\rx\"",
]


def printed(script):
    return subprocess.run(["bash"], input=script, capture_output=True, check=True).stdout


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_commands_end_where_bash_ends_them(newline):
    text = "".join(f"{it}\n" for it in WRITTEN)
    saved = text.replace("\n", newline).encode()
    check(saved, 0)
    commands = commands_in(saved)
    assert len(commands) == len(WRITTEN) - 1
    assert printed(b"\n".join(commands)) == printed(text.encode())


def test_no_block_and_no_write_ends_inside_a_command():
    chance = random.Random(1)
    text = "".join(f"{it}\r\n" for it in chance.choices(WRITTEN, k=9000)).encode()
    commands, tail, at = [], b"", 0
    while piece := text[at : at + chance.choice([1, 2, 3, 5, 8] * 200 + [70_000])]:
        at += len(piece)
        check(tail + piece, 0)
        blocks, tail = cut_into_blocks(tail + piece)
        commands += (it for block in blocks for it in commands_in(block))
    assert (commands, tail) == (commands_in(text), b"")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"true\n# my tasks\recho one\recho two\r", "line 2 .* CR alone"),
        (b"\xef\xbb\xbf# it's mine\recho 'one'\r\n", "line 1 .* CR alone"),
        (b"echo one\recho two\r\n", "line 1 .* CR alone"),
        (b"true\nrm a \\ \n b\n", "line 2 .* blank after"),
        (b"true\n" + b"a \\\n" * MAX_COMMAND_BYTES, "line 2 .* longer"),
    ],
    ids=range(5),
)
def test_a_list_that_would_be_misread_is_refused(text, cause):
    with pytest.raises(OSError, match=cause):
        check(text, 0)


def test_the_number_of_a_resumed_task_is_no_part_of_its_length():
    check(b"UEM_TASK=7; %s\n" % (b"x" * MAX_COMMAND_BYTES), 0)
    with pytest.raises(OSError, match="longer"):
        check(b"UEM_TASK=7; x%s\n" % (b"x" * MAX_COMMAND_BYTES), 0)
