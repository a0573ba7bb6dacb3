"""Lines of a task list that begin a script, whose next lines would run without them."""

import pytest

from uemfs.model import tasklist


@pytest.mark.parametrize("end", [b"\n", b" \r\n"])
@pytest.mark.parametrize(
    "line",
    [
        *(b"for i in 1 2; do", b"  do", b"if test -e 'a;b';then", b"then", b"tidy() {", b"{"),
        *(b"cat <<EOF", b"cat <<-'END' > out", b'python3 -c "', b"cd x && bash -c '"),
    ],
)
def test_a_line_that_begins_a_script_is_refused(line, end):
    with pytest.raises(OSError, match=r"line 7 of the task list begins .* script"):
        tasklist.check(b"true\n" + line + end + b"rm -r out/$i\n", 5)


@pytest.mark.parametrize(
    "line",
    [
        *(b"echo what to do", b"# first this; then", b"true # a; do", rb"echo a\; then", b"echo {"),
        *(b"for i in 1 2; do \\\n echo $i; done", b"echo $((1 << N))", b"cat <<<WORD", b"undo"),
        *(b"echo 'a <<B > c'", b"grep -c ' '", b'echo "cut -c "', b"echo \\\n  do"),
    ],
)
def test_a_line_that_only_looks_like_one_is_taken(line):
    tasklist.check(line + b"\n", 0)
    assert tasklist.whole_size(line + b"\n") == len(line) + 1
