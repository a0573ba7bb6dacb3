"""What `uem map --resume` knows a task by. The journals in `stored` are from the first release."""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")
NUMBERED = "echo {} >> starts; test {} != c || test -e mended && echo {} > out.$UEM_TASK"


def outputs(directory):
    return " ".join(it.read_text().strip() for it in sorted(directory.glob("out.*")))


def test_an_input_keeps_its_number_however_the_input_and_command_change(cluster, tmp_path):
    def run(inputs, line=NUMBERED, status=0):
        text = "\n".join(inputs)
        cluster.uem("map", "--resume", "journal", line, input=text, status=status, cwd=tmp_path)

    run("acbac", status=1)
    (tmp_path / "mended").touch()
    run("xcbcaa")
    assert outputs(tmp_path) == "a c b a c x"
    assert sorted((tmp_path / "starts").read_text().split()) == list("aabccccx")
    run("bx", "echo new-{} > out.$UEM_TASK")
    assert outputs(tmp_path) == "a c new-b a c new-x"


def test_the_failures_run_again_under_their_numbers(cluster, tmp_path):
    cluster.uem("map", "--failures=failed", NUMBERED, input="a\nb\nc\n", status=1, cwd=tmp_path)
    (tmp_path / "mended").touch()
    cluster.uem("map", input=(tmp_path / "failed").read_text(), cwd=tmp_path)
    assert outputs(tmp_path) == "a b c"


def test_another_directory_has_its_own_results_and_a_renamed_one_keeps_them(cluster, tmp_path):
    def run(name, journal="journal"):
        arguments = "map", "--resume", journal, "-o", "-", "cat"
        return cluster.uem(*arguments, input="data\n", cwd=tmp_path / name)

    first, copy, renamed = (tmp_path / it for it in ("first", "copy", "renamed"))
    first.mkdir()
    (first / "data").write_text("1")
    assert run("first").stdout == "1"
    shutil.copytree(first, copy)
    (copy / "data").write_text("2")
    for journal in "journal", "../first/journal":
        done = run("copy", journal)
        assert (done.stdout, str(first) in done.stderr) == ("2", True)
    (first / "data").unlink()
    first.rename(renamed)
    assert run("renamed").stdout == "1"


@pytest.mark.parametrize(
    ("journal", "arguments", "inputs", "printed"),
    [
        (
            "journal-1-output",
            ["-o", "-", "test {} != e || test -e mended && echo old {}"],
            "a\nb c\na\nit's\ne\n",
            "old a\nold b c\nold a\nold it's\nold e\n",
        ),
        (
            "journal-1-batches",
            ["-n2", "sh", "-c", 'test "$1" != 3 || test -e mended && echo "$@"', "sh"],
            "1\n2\n3\n4\n5\n",
            "3 4\n",
        ),
        (
            "journal-1-lines",
            [],
            "echo one\r\n# note\r\ntest -e mended && echo $UEM_TASK\r\necho three\r\n",
            "1\n",
        ),
    ],
)
def test_a_journal_of_format_1_resumes(cluster, tmp_path, journal, arguments, inputs, printed):
    shutil.copy(STORED / journal, tmp_path)
    (tmp_path / "mended").touch()
    first, second = (
        cluster.uem("map", "--resume", journal, *arguments, input=inputs, cwd=tmp_path)
        for _ in range(2)
    )
    skipped = [int(it.stderr.split()[2]) for it in (first, second)]
    assert (first.stdout, skipped) == (printed, [4, 5] if "-o" in arguments else [2, 3])
    assert second.stdout == (printed if "-o" in arguments else "")
