"""Task lists on real daemons."""

import errno
import os
import shutil

import psutil
import pytest

from harness.needs import need_root
from harness.users import acting_as
from harness.waiting import eventually
from tests.tasks.lists import BOTH, begin, gate, results, statuses


def test_a_whole_session_in_a_shell(cluster):
    printed = cluster.sh(
        r"""cd cloud/cpus=2; id=$(cat clone)
        printf '\xef\xbb\xbfecho zero\r\n\r\n# note\nexit 3\nno-such-program\n' > $id/tasks
        cat $id/wait $id/stdout $id/failed; sort $id/results | cut -d' ' -f1,2
        cat $id/task/0/stdout; grep -c 'not found' $id/task/2/stderr; grep ^exit= $id/task/1/info
        ls $id/task | xargs; wc -l < $id/tasks; cmp $id/results $id/log/results
        again=$(cat clone); cat $id/failed > $again/tasks; wc -l < $again/results"""
    )
    assert printed.splitlines() == [
        *("1", "zero", "exit 3", "no-such-program", "0 0", "1 3", "2 127"),
        *("zero", "1", "exit=3", "0 1 2", "5", "2"),
    ]


def test_the_streams_of_an_ended_job_have_sizes_for_programs_that_trust_them(cluster, tmp_path):
    listed = begin(cluster, ["echo zero", "exit 3"], on="")
    alone, group = (cluster.start("exec echo out", on=on) for on in ("", "num=2"))
    for job in listed, alone, group:
        cluster.wait(job)
    for path, text in {
        f"{listed}/failed": "exit 3\n",
        f"{listed}/stdout": "zero\n",
        f"{listed}/task/0/stdout": "zero\n",
        f"{alone}/stdout": "out\n",
        f"{alone}/stderr": "",
        f"{group}/stdout": "out\nout\n",
        f"{group}/1/stdout": "out\n",
    }.items():
        assert (cluster.root / path).stat().st_size == len(text), path
        shutil.copyfile(cluster.root / path, tmp_path / "copy")  # by sendfile
        assert (tmp_path / "copy").read_text() == text, path

    merged = cluster.start("exec seq 1000000", on="num=2")  # it comes in pieces of odd lengths
    cluster.wait(merged)
    for path in f"{merged}/stdout", f"{merged}/log/stdout":
        shutil.copyfile(cluster.root / path, tmp_path / "copy")
        assert (tmp_path / "copy").stat().st_size == 2 * 6_888_896, path

    running = cluster.start("sh echo out; sleep 600")
    eventually(lambda: cluster.read(f"proc/{running}/log/stdout"))
    assert (cluster.root / running / "stdout").stat().st_size == 0


def test_tasks_start_while_the_list_is_open_and_info_counts_them(cluster, tmp_path):
    job = cluster.start(on="cpus=2")
    lines = f"true\nfalse\n{gate(tmp_path / 'go')}\n" + f"{gate(tmp_path / 'go')}\n" * 4
    cluster.write(f"proc/{job}/tasks", lines, append=True)
    counts = {"tasks_waiting": 3, "tasks_running": 2, "tasks_done": 1, "tasks_failed": 1}
    cluster.await_info(f"proc/{job}", state="running", tasks=7, **counts)
    assert list(results(cluster, job, "log/results")) == [0, 1]
    assert cluster.info(f"proc/{job}/task/6")["state"] == "waiting"
    (tmp_path / "go").touch()
    cluster.await_info(f"proc/{job}", state="running", tasks_done=6)
    cluster.write(f"proc/{job}/ctl", "eof\n")
    assert cluster.wait(job) == 1
    info = cluster.info(f"proc/{job}")
    assert (info["state"], info["tasks_done"]) == ("failed", "6")
    assert info["reason"].startswith("1 of 7 tasks failed, first task 1 on ")
    with pytest.raises(OSError, match="ended") as refusal:
        cluster.write(f"proc/{job}/tasks", "true\n")
    assert refusal.value.errno == errno.EPIPE


def test_a_job_runs_a_command_or_a_list_but_not_both(cluster):
    listing, running = begin(cluster, ["sleep 60"]), cluster.start("exec sleep 60")
    for path, text in ((f"{listing}/ctl", "exec true\n"), (f"{running}/tasks", "true\n")):
        with pytest.raises(OSError, match="already") as refusal:
            cluster.write(f"proc/{path}", text)
        assert refusal.value.errno == errno.EBUSY


def test_an_empty_list_succeeds(cluster):
    job = begin(cluster, [])
    assert (cluster.wait(job), results(cluster, job)) == (0, {})


def test_a_queued_list_waits_for_its_turn(cluster):
    blocker = cluster.start("exec sleep 60", on="name=a/cpus=all")
    job = begin(cluster, ["echo late"], on="name=a", directory="queue")
    cluster.await_info(f"proc/{job}", state="queued", tasks_waiting=1)
    cluster.write(f"proc/{blocker}/ctl", "kill\n")
    assert (cluster.wait(job), cluster.read(f"proc/{job}/stdout")) == (0, "late\n")


def test_a_cut_last_line_is_not_run(cluster, tmp_path):
    job = cluster.start()
    cluster.write(f"proc/{job}/tasks", f"true\ntouch {tmp_path}/cut")
    assert (cluster.wait(job), statuses(cluster, job)) == (1, [0])
    assert "newline" in cluster.info(f"proc/{job}")["reason"]
    assert not list(tmp_path.iterdir())


def test_a_list_that_was_partly_refused_does_not_pass_for_done(cluster):
    job = cluster.start()
    with pytest.raises(OSError, match=r"line 2 .* NUL"):
        cluster.write(f"proc/{job}/tasks", [b"true\n", "true\n".encode("utf-16")])
    assert (cluster.wait(job), statuses(cluster, job)) == (1, [0])
    assert "NUL" in cluster.info(f"proc/{job}")["reason"]


def test_lines_of_writers_that_append_at_once_stay_whole(cluster):
    printed = cluster.sh(
        r"""id=$(cat cloud/clone); exec 3>>proc/$id/tasks 4>>proc/$id/tasks
        printf 'echo o' >&3; printf 'echo two\n' >&4; printf 'ne\n' >&3; exec 3>&- 4>&-
        echo eof > proc/$id/ctl; cat proc/$id/stdout proc/$id/wait"""
    )
    assert printed == "two\none\n0\n"


def test_output_is_never_mixed(cluster):
    slow = "for n in 1 2 3; do echo $UEM_TASK; printf $UEM_TASK >&2; sleep 0.01; done"
    large = "yes $UEM_TASK | head -c 1000000"
    job = begin(cluster, [slow, large] * 5, on=BOTH)
    ended = [int(line.split()[0]) for line in cluster.read(f"proc/{job}/results").splitlines()]
    wanted = {task: f"{task}\n" * (500000 if task % 2 else 3) for task in ended}
    assert cluster.read(f"proc/{job}/stdout", via="b") == "".join(wanted.values())
    assert cluster.read(f"proc/{job}/stderr") == "".join(f"{n}" * 3 for n in ended if n % 2 == 0)
    assert {task: cluster.read(f"proc/{job}/task/{task}/stdout") for task in ended} == wanted
    assert {row.node for row in results(cluster, job).values()} == {"a", "b"}


def test_many_tasks_may_name_one_output_file(cluster, tmp_path):
    job = begin(cluster, [f"echo {n}" for n in range(50)], f"stdout {tmp_path}/all", on=BOTH)
    assert (cluster.wait(job), cluster.read(f"proc/{job}/stdout")) == (0, "")
    assert sorted(map(int, (tmp_path / "all").read_text().split())) == list(range(50))


def test_a_plain_command_has_no_shell_and_no_input(cluster, tmp_path):
    (tmp_path / "bare").write_text("echo script\n")
    (tmp_path / "bare").chmod(0o755)
    job = begin(cluster, ["cat /proc/self/stat", "cat", "./bare"], f"dir {tmp_path}", on="")
    stat, script = cluster.read(f"proc/{job}/stdout").splitlines()
    pid, _, _, _, group = stat.split()[:5]
    assert group == pid, "a shell would lead the task's process group"
    assert (script, cluster.wait(job)) == ("script", 0)


def test_each_slot_has_its_own_cpus_and_threads(cluster, tmp_path):
    line = "echo $UEM_SLOT $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/self/status)"
    meet = f"touch {tmp_path}/$UEM_TASK; {gate(tmp_path / '0')}; {gate(tmp_path / '1')}; {line}"
    rows = sorted(
        map(str.split, cluster.read(f"proc/{begin(cluster, [meet] * 2)}/stdout").split("\n")[:2])
    )
    assert [row[:2] for row in rows] == [["0", "1"], ["1", "1"]]
    assert len({row[3] for row in rows}) == min(2, len(os.sched_getaffinity(0)))
    wide = cluster.read(f"proc/{begin(cluster, [line] * 2, 'threads 2')}/stdout")
    assert [row.split()[:2] for row in wide.splitlines()] == [["0", "2"]] * 2


def test_no_task_waits_behind_a_long_one_while_a_slot_is_idle(cluster, tmp_path):
    job = begin(cluster, [gate(tmp_path / "go"), *["true"] * 40], on="num=2")
    cluster.await_info(f"proc/{job}", tasks_done=40)
    (tmp_path / "go").touch()
    assert cluster.wait(job) == 0


def test_tasktime_ends_a_task_and_all_that_it_started(cluster):
    stubborn = "(trap '' TERM; exec sleep 60) & echo $!; wait"
    job = begin(cluster, [stubborn, "sleep 60", "true"], "tasktime 1500ms")
    assert statuses(cluster, job) == [124, 124, 0]
    assert "limit of 1.5 s" in cluster.read(f"proc/{job}/task/1/stderr")
    child = int(cluster.read(f"proc/{job}/task/0/stdout"))
    eventually(lambda: psutil.pid_exists(child), lambda exists: not exists)


def test_a_task_that_ends_while_its_engine_is_held_up_is_not_late(cluster):
    hold_up = 'setsid sh -c "sleep 2; kill -CONT $PPID" > /dev/null 2>&1 & kill -STOP $PPID'
    assert statuses(cluster, begin(cluster, [hold_up], "tasktime 1500ms")) == [0]


def test_retry_repeats_only_the_tasks_that_fail(cluster, tmp_path):
    count = f"echo >> {tmp_path}/$UEM_TASK; tries=$(wc -l < {tmp_path}/$UEM_TASK); echo $tries"
    job = begin(cluster, [count, f"{count}; [ $tries = 2 ]", f"{count}; exit 7"], "retry 2", on="")
    assert (statuses(cluster, job), cluster.wait(job)) == ([0, 0, 7], 1)
    assert [len((tmp_path / str(task)).read_text()) for task in range(3)] == [1, 2, 3]
    assert sorted(cluster.read(f"proc/{job}/stdout").split()) == ["1", "2", "3"]
    assert cluster.info(f"proc/{job}/task/2")["attempt"] == "3"


def test_failfast_ends_all_and_names_the_task(cluster):
    commands = ["sleep 60", "exit 3", *["sleep 60"] * 20]
    job = begin(cluster, commands, "failfast")
    assert cluster.wait(job) == 1
    info = cluster.info(f"proc/{job}")
    assert info["state"] == "failed"
    assert "task 1 " in info["reason"] and "status 3" in info["reason"]
    assert cluster.read(f"proc/{job}/failed").splitlines() == commands


@pytest.mark.parametrize(("ending", "status"), [("killed", 143), ("timeout", 124)])
def test_an_ended_list_keeps_what_ran_and_lists_the_rest(cluster, tmp_path, ending, status):
    commands = ["true", f"echo begun; touch {tmp_path}/begun; sleep 60", "echo never"]
    job = begin(cluster, commands, "retry 1", on="time=2s" if ending == "timeout" else "")
    eventually((tmp_path / "begun").exists)
    if ending == "killed":
        cluster.write(f"proc/{job}/ctl", "kill\n")
    assert (cluster.wait(job), cluster.info(f"proc/{job}")["state"]) == (status, ending)
    assert (statuses(cluster, job), cluster.read(f"proc/{job}/stdout")) == ([0, 143], "begun\n")
    assert cluster.read(f"proc/{job}/failed").splitlines() == commands[1:]


def test_a_list_whose_last_task_meets_the_time_limit_is_out_of_time(cluster):
    job = begin(cluster, ["sleep 60"], on="time=1s")
    assert (cluster.wait(job), cluster.info(f"proc/{job}")["state"]) == (124, "timeout")


def test_a_full_disk_under_the_output_file_is_named(cluster):
    job = begin(cluster, ["echo lost"], "stdout /dev/full")
    assert cluster.wait(job) and statuses(cluster, job) == [137]
    assert "its `stdout` file: No space left" in cluster.info(f"proc/{job}")["reason"]


def test_a_missing_directory_fails_the_list(cluster):
    job = begin(cluster, ["true"], "dir /no/such/place")
    assert (cluster.wait(job), cluster.read(f"proc/{job}/failed")) == (126, "true\n")
    assert "/no/such/place" in cluster.info(f"proc/{job}")["reason"]


def test_release_deletes_the_list(cluster):
    job = begin(cluster, ["true"])
    assert cluster.wait(job) == 0
    assert list(cluster.dir.glob(f"root/**/tasks/{job}.*"))
    cluster.write(f"proc/{job}/ctl", "release\n")
    eventually(lambda: list(cluster.dir.glob(f"root/**/tasks/{job}.*")), lambda left: not left)


def test_a_list_can_be_killed_as_it_starts(cluster):
    for _ in range(10):
        with cluster.connect() as api, api.allocate("cpus=4") as job:
            job.run_tasks(b"sleep 60\n" * 8)
            job.kill()
            assert job.wait() == 143  # and not 137, after the grace time


def test_tasks_run_as_their_owner_and_are_closed_to_others(cluster):
    need_root()
    cluster.connect().close()  # imports, while we may still read them
    with acting_as("daemon"):
        owner = cluster.connect()
    with acting_as("nobody"):
        other = cluster.connect()
    with owner, other, owner.allocate() as job:
        job.ctl("dir", "/")
        job.run_tasks(b"id -un\n", end=False)
        assert next(job.stream()) == b"daemon\n"
        for name in [
            "tasks",
            "results",
            "details",
            "failed",
            "log/results",
            "task/0/info",
            "task/0/stdout",
        ]:
            with pytest.raises(PermissionError):
                other.read(f"proc/{job.id}/{name}")
        with pytest.raises(PermissionError):
            other.write(f"proc/{job.id}/tasks", "id\n", append=True)
