"""Starting a command without a shell must change nothing but the speed."""

import random
import subprocess

import pytest

from uemfs.node.shepherd.engine.words import plain_words


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"/bin/true", [b"/bin/true"]),
        (b" gzip\t-9  --suffix=.z caf\xc3\xa9 ", [b"gzip", b"-9", b"--suffix=.z", b"caf\xc3\xa9"]),
        (b"wc 'a b' '' x'$(y)'z 'p''q'", [b"wc", b"a b", b"", b"x$(y)z", b"pq"]),
        (b"exec echo 'a\\n'", [b"echo", b"a\\n"]),
    ],
)
def test_plain_commands_need_no_shell(line, words):
    assert plain_words(line) == words


@pytest.mark.parametrize(
    "line",
    [
        "exit 3",
        "cd /",
        "echo hi",
        "A=1 env",
        "ls *",
        "ls ~",
        "a | b",
        "a > b",
        "ls 'x",
        "exec",
        "''",
    ],
)
def test_the_rest_is_left_to_the_shell(line):
    assert plain_words(line.encode()) is None


def test_words_are_those_that_the_shell_would_find():
    chance = random.Random(5)
    letters = "ab  \t'''=-%^,:+@$\\\"#*~é"
    tails = ["".join(chance.choices(letters, k=chance.randrange(9))).encode() for _ in range(4000)]
    plain = {tail: words for tail in tails if (words := plain_words(b"w " + tail))}
    script = b"".join(b"printf '%%s|' w %s\necho\n" % tail for tail in plain)
    printed = subprocess.run(["sh"], input=script, capture_output=True, check=True).stdout
    assert len(plain) > 300
    assert printed.splitlines() == [b"|".join(words) + b"|" for words in plain.values()]
