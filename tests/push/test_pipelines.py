"""`uem push` on a real cluster."""

import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from harness.cluster import UEM, finish
from harness.waiting import eventually

ROOT = Path(__file__).parent.parent.parent
C = {"LC_ALL": "C"}


def push(cluster, pipeline, *options, input="", **more):
    return cluster.uem("push", "-c", pipeline, *options, input=input, env=C, **more)


def live_jobs(cluster):
    with cluster.connect() as api:
        return api.jobs("state=new,queued,running,stopped")


def test_plain_stages_have_a_node_each_and_pass_any_bytes(cluster):
    data = random.Random(1).randbytes(3 << 20)
    stage = "{ echo $UEM_NODE >&2; cat; }"
    done = push(cluster, " | ".join([stage] * 3), "--on=os=mos", input=data, text=False)
    assert done.stdout == data
    assert sorted(done.stderr.split()) == [b"a", b"b", b"c"]


def test_a_small_room_is_shared_and_members_know_their_place(cluster):
    text = "seq 2 |<[2] sed s/^/%{rank}-$UEM_SIZE-$UEM_NODE-/ >|<[2] cat >| sort | cat"
    assert push(cluster, text, "--on=d/cpus=2").stdout == "0-2-d-1\n1-2-d-2\n"


def test_a_hash_pipe_between_all_cpus(cluster):
    text = "seq 9999 |<[16] cat >|<[16] cat >| wc -l"
    assert push(cluster, text, input=None, stdin=subprocess.DEVNULL).stdout == "9999\n"


def test_long_records_are_never_mixed(cluster):
    lines = [letter * 300_000 + "\0" for letter in "abcdefgh\n"]
    done = push(cluster, "|<[3] cat >|<[2] cat", "-0", input="".join(lines))
    assert sorted(done.stdout.split("\0")) == sorted("".join(lines).split("\0"))


def test_the_key_may_be_another_field(cluster):
    rows = "".join(f"{number},key {number % 7}\n" for number in range(200))
    done = push(cluster, ">|<[3] cut -d, -f2 | sort -u >| wc -l", "-t,", "-k2", input=rows)
    assert done.stdout == "7\n"


def test_an_ordered_merge_after_a_hash_pipe(cluster):
    """One member gets next to nothing, so the merge waits for it while the other has much."""
    text = "{ echo a; yes b $(seq 500) | head -n 20000; echo d; } >|<[2] cat >| cut -c1 | uniq -c"
    done = push(cluster, text, "--records", ROOT / "examples/ordered_merge.py")
    assert done.stdout.split() == ["1", "a", "20000", "b", "1", "d"]


def test_record_modules_are_found_by_entry_points(cluster, tmp_path):
    (tmp_path / "semicolons.py").write_text("END = b';'")
    (package := tmp_path / "semicolons-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: semicolons\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[uemfs.records]\nsemi = semicolons\n")
    arguments = "push", "--records=semi", "-c", "printf 'a;b;' |<[2] sed 's/./&%{rank}/'"
    done = cluster.uem(*arguments, env={"PYTHONPATH": str(tmp_path)})
    assert done.stdout in ("a0;b1;", "b1;a0;")


def test_a_fault_in_a_record_module_fails_the_pipeline(cluster, tmp_path):
    (module := tmp_path / "m.py").write_text("def merge(streams):\n    yield b'x'\n    1 / 0\n")
    said = push(cluster, "seq 9 |< cat >| wc", "--records", module, status=1).stderr
    assert re.search(r"stage 3 \(wc\), on \w: line 3 of .*m.py: ZeroDivisionError", said)


def test_a_failed_stage_is_named_and_ends_the_rest(cluster):
    text = "sleep 600 |<[3] test %{rank} != 1 || { echo last words; exit 7; } >| cat"
    done = push(cluster, text, status=7)
    assert done.stdout == "last words\n"
    named = r"uem push: stage 2 \(test .*\), member 1 of 3, on \w: exited with status 7\n"
    assert re.fullmatch(named, done.stderr)
    assert not live_jobs(cluster)


def test_a_failure_counts_though_nobody_reads_the_stage(cluster):
    assert "stage 1 (false)" in push(cluster, "false | true", status=1).stderr


@pytest.mark.parametrize(
    "text",
    [
        "yes |<[2] cat >|<[2] cat >| head -1",
        f"{sys.executable} -c 'while 1: print(\"y\")' 2>/dev/null | head -1",
    ],
    ids=["yes", "python"],
)
def test_a_reader_may_leave_early(cluster, text):
    done = push(cluster, text)
    assert done.stdout == "y\n"
    assert "uem push" not in done.stderr


def test_a_member_that_leaves_a_hash_pipe_takes_nothing_from_the_others(cluster):
    text = "seq 500000 >|<[2] if [ %{rank} = 0 ]; then tail -n 1; fi >| cat"
    assert int(push(cluster, text).stdout) > 499_990


def test_refusals_leave_nothing(cluster):
    for text, options, status, message in [
        ("a |<[17] b", [], 1, "stage 2 (b) needs a CPU for each of its 17 members"),
        ("a |<[5] b", ["--on=num=1"], 1, "is 4 (num=1/cpus=4)"),
        ("a" + " |<[16] b" * 10, [], 1, "it may have 2048 links"),
        ("a | b", ["--on=os=plan9"], 1, "os=plan9 is short"),
        ("a |\nif b; fi", [], 2, "line 2: bash cannot read `if b; fi`"),
        ("a | b", ["--records=lnes"], 2, "no record module is named 'lnes'"),
        ("a | b", ["--python=/no/python"], 1, "--python"),
        ("a | b", ["--export", "-d"], 2, "cannot --detach"),
    ]:
        assert message in push(cluster, text, *options, status=status).stderr
    assert not live_jobs(cluster)


def test_two_pipelines_that_each_need_all_cpus_take_turns(cluster):
    blocker = cluster.start(on="num=4/cpus=all")
    both = [cluster.spawn(UEM, "push", "-c", "seq 99 |<[16] cat >| wc -l") for _ in range(2)]
    cluster.await_blocked("clone", 2)
    cluster.write(f"proc/{blocker}/ctl", "release\n")
    assert [finish(it).stdout for it in both] == ["99\n", "99\n"]


def test_ctrl_c_leaves_nothing(cluster):
    child = cluster.spawn(UEM, "push", "-c", "sleep 600 |<[3] sh -c 'echo $$; exec sleep 600'")
    pids = [int(child.stdout.readline()) for _ in range(3)]
    child.send_signal(signal.SIGINT)
    assert finish(child, -signal.SIGINT).stderr == ""
    assert not live_jobs(cluster)
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_detached_pipeline_is_one_job(cluster, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    job = push(cluster, f"cat {gate} |< tr a b >| sort | {{ cat; exit 3; }}", "-d").stdout.strip()
    gate.write_text("c\na\n")
    assert cluster.wait(job) == 3
    logs = cluster.uem("logs", job)
    assert logs.stdout == "b\nc\n"
    assert "stage 4" in logs.stderr


def test_a_script_runs_here_and_its_pipelines_there(cluster, tmp_path):
    script = """\ufeff#!/usr/bin/env -S uem push
twice() { sed p; }
width=2
for count in "$@"; do
    seq "$count" |<[$width] twice    # it's a comment
        >| wc -l
done
cat <<END | sed "s/$/ ${UEM_JOB:+there}/" && echo "here$UEM_JOB"
$1
END
true | false || exit 9
"""
    (path := tmp_path / "script").write_bytes(script.replace("\n", "\r\n").encode())
    assert cluster.uem("push", path, 3, 4, status=9).stdout == "6\n8\n3 there\nhere\n"


def test_text_arrives_as_the_same_bytes_in_any_locale(cluster):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    done = cluster.uem("push", "-c", ': é; echo é\udce9 "$1" | cat', "ü", env=ascii_only)
    assert done.stdout == "é\udce9 ü\n"


def test_nodes_that_are_drained_are_not_waited_for(cluster):
    cluster.write("nodes/d/ctl", "drain\n")
    try:
        cluster.await_info("nodes/d", state="drained")
        said = push(cluster, "a |<[13] b", status=1).stderr
        assert "is 12 (num=3/cpus=4) while d cannot be used" in said
    finally:
        cluster.write("nodes/d/ctl", "resume\n")


def test_explain_runs_nothing(cluster):
    assert push(cluster, "touch ran |< b >|<[2] c", "--explain").stdout.splitlines() == [
        "line 1: one job on num=4/cpus=2, with a rank on each node",
        "stage 1: touch ran  [1 member, rank 3]",
        "  |<   fan-out: 3 splices and 1 local pipe",
        "stage 2: b  [4 members, ranks 0,1,2,3]",
        "  >|<  hash pipe on field 1: 6 splices and 2 local pipes",
        "stage 3: c  [2 members, ranks 1,2]",
        "  >|   fan-in: 2 splices",
        "stage 4: cat  [1 member, rank 0]",
    ]
    assert not (cluster.scratch / "ran").exists()
