"""`uem map` on real daemons."""

import os
import signal

import pytest

from harness.cluster import UEM, finish
from tests.tasks.lists import BOTH, gate


def test_lines_are_commands_without_a_command(cluster):
    done = cluster.uem("map", "-j1", input="\ufeffecho a\r\n\n# note\necho b >&2\necho c")
    assert (done.stdout, done.stderr) == ("a\nc\n", "b\n")


def test_odd_file_names_stay_data(cluster, tmp_path):
    names = [b"a b", b"it's", b'"q"', b"$(touch x)", b"n\nl", b"*", b"\xff", b"%{rank}"]
    for name in names:
        (tmp_path / os.fsdecode(name)).write_bytes(name + b"|")
    listing = b"\0".join(names)
    done = cluster.uem("map", "-0", "-k", "cat", "{}", input=listing, text=False, cwd=tmp_path)
    assert done.stdout == b"|".join(names) + b"|"
    assert len(list(tmp_path.iterdir())) == len(names)


def test_output_comes_in_input_order_on_request(cluster, tmp_path):
    commands = f"{gate(tmp_path / 'go')}; echo first\necho second\ntouch {tmp_path}/go\n"
    assert cluster.uem("map", "--keep-order", input=commands).stdout == "first\nsecond\n"


def test_output_comes_while_the_input_is_open_and_ctrl_c_frees_the_nodes(cluster):
    child = cluster.spawn(UEM, "map", "--on", BOTH)
    print("echo early\nsleep 60", file=child.stdin, flush=True)
    assert child.stdout.readline() == "early\n"
    child.send_signal(signal.SIGINT)
    assert child.wait(30) == -signal.SIGINT
    assert "interrupted: 0 of 2 tasks failed, and 1 did not end" in child.stderr.read()
    cluster.await_idle()


def test_failures_are_summed_up(cluster):
    done = cluster.uem("map", "--progress", "exit {}", input="0\n3\n0\n", status=1)
    bar, heading, failure = done.stderr.splitlines()[-3:]
    assert "3/3, 1 failed" in bar and "/s" in bar and "left" in bar
    assert heading == "uem map: 1 of 3 tasks failed"
    assert failure.startswith("  status 3: ")


def test_every_failure_is_listed_with_its_reason_and_can_be_run_again(cluster, tmp_path):
    line = (
        "test -e mended || { echo first >&2; printf 'no \\033%s\\n\\n' {} >&2; kill $$; }; echo {}"
    )
    names = [f"it's {n}" for n in range(12)]
    arguments = "map", "-j1", "--failures", "failed", line
    done = cluster.uem(*arguments, input="\n".join(names), status=1, cwd=tmp_path)
    assert "\n    no \\x1bit's 0\n" in done.stderr and done.stderr.endswith("of --failures\n")
    listed = (tmp_path / "failed").read_text()
    assert listed.startswith("# status 143 (SIGTERM)\n# first\n# no \\x1bit's 0\n")
    (tmp_path / "mended").touch()
    assert cluster.uem("map", "-k", input=listed, cwd=tmp_path).stdout.splitlines() == names


def test_the_output_file_has_each_success_once_over_all_runs(cluster, tmp_path):
    arguments = "map", "--resume", "journal", "-o", "results", "echo {} | tee -a starts; test -e {}"
    for name, status, results in ("z", 1, "z\n"), ("x", 1, "x\nz\n"), ("y", 0, "x\ny\nz\n"):
        (tmp_path / name).touch()
        cluster.uem(*arguments, input="x\ny\nz\n", status=status, cwd=tmp_path)
        assert (tmp_path / "results").read_text() == results
    assert sorted((tmp_path / "starts").read_text().split()) == list("xxyyyz")


def test_a_resumed_run_repeats_a_task_only_for_output_that_was_not_kept(cluster, tmp_path):
    def run(inputs, *options):
        arguments = "map", "--resume", "journal", *options, "echo {} | tee -a starts"
        return cluster.uem(*arguments, input=inputs, cwd=tmp_path).stderr.count("run again")

    assert [run("x\ny\n"), run("x\ny\nz\n", "-o", "results"), run("x\ny\nz\n")] == [0, 1, 0]
    assert run("x\ny\nz\n", "-o", "results") == 0
    assert sorted((tmp_path / "starts").read_text().split()) == list("xxyyz")
    assert (tmp_path / "results").read_text() == "x\ny\nz\n"


def test_batches_and_reduce(cluster):
    numbers = "".join(f"{n}\n" for n in range(1, 8))
    done = cluster.uem("map", "--batch=3", "--reduce", "tr ' \n' '+;'", "echo", input=numbers)
    assert done.stdout == "1+2+3;4+5+6;7;"


def test_resume_runs_only_what_is_left_and_reduces_over_all(cluster, tmp_path):
    line = "echo {} >> starts; cat {}"
    arguments = ("map", "-j1", "--resume", "journal", "--reduce", "cat", line)
    (tmp_path / "x").write_text("X")
    first = cluster.uem(*arguments, input="x\ny\nx\n", status=1, cwd=tmp_path)
    assert (first.stdout, "--reduce command was not run" in first.stderr) == ("", True)
    with (tmp_path / "journal").open("ab") as journal:
        journal.write(b"0123456789abcdef01234567 500\ncut short")
    (tmp_path / "y").write_text("Y")
    for _ in range(2):
        assert cluster.uem(*arguments, input="x\ny\nx\n", cwd=tmp_path).stdout == "XYX"
    assert (tmp_path / "starts").read_text().split() == ["x", "y", "x", "y"]


def test_resume_leaves_another_kind_of_file_alone(cluster, tmp_path):
    (tmp_path / "data").write_text("precious\n")
    done = cluster.uem("map", "--resume", tmp_path / "data", input="true\n", status=1)
    assert "no journal" in done.stderr
    assert (tmp_path / "data").read_text() == "precious\n"


@pytest.mark.parametrize(
    ("arguments", "text", "status", "words"),
    [
        ("echo", "a\0b\0", 1, "give -0"),
        ("echo", "a\rb\r", 1, "CR alone"),
        ("--batch 2", "", 2, "needs a COMMAND"),
        ("-o a --resume ./a echo", "", 2, "give --output another file"),
        ("-o a --reduce cat echo", "", 2, "drop -o"),
        ("echo a b", "\n", 0, "had no lines"),
        ("-j0 echo", "", 2, "--procs"),
        ("--tasktime 5 echo", "", 2, "ambiguous"),
        ("--on cpus=1 -j2 echo", "a\n", 1, "CPU"),
        ("--failfast -j1", "false\ntrue\n", 1, "1 never ran"),
    ],
)
def test_mistakes_are_named(cluster, arguments, text, status, words):
    child = cluster.spawn(UEM, "map", *arguments.split())
    assert words in finish(child, status, text).stderr
