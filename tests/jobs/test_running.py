"""A job from its clone to its end."""

import errno
import json

import psutil
import pytest

from harness.cluster import UEM
from harness.waiting import eventually
from uemfs.daemon.local.processes import is_gone


def run(cluster, *commands, **options):
    job = cluster.start(*commands, **options)
    cluster.wait(job)
    return job


def output(cluster, *commands, **options):
    return cluster.read(f"proc/{cluster.start(*commands, **options)}/stdout")


def test_when_wait_answers_info_is_final_and_the_nodes_are_free(cluster):
    job = cluster.start("sh exit 3", on="os=mos/lwkcpus=12/num=2/cpus=all")
    assert cluster.wait(job) == 3
    assert cluster.info("nodes/a")["cpus_free"] == cluster.info("nodes/b")["cpus_free"] == "4"
    info = cluster.info(f"proc/{job}")
    assert (info["state"], info["exit"], info["nodes"], info["cpus"]) == ("failed", "3", "a,b", "4")
    assert float(info["submitted"]) <= float(info["started"]) <= float(info["ended"])
    assert int(info["max_rss"]) > 0
    assert cluster.read(f"proc/{job}/status").startswith(f"{job} failed on a,b, exit 3")


def test_arguments_arrive_unchanged(cluster):
    printed = output(cluster, "exec printf [%s] 'a b' '' '$HOME' 'x && y' %{other}")
    assert printed == "[a b][][$HOME][x && y][%{other}]"
    assert output(cluster, json.dumps(["exec", "printf", "%s", "two\nlines"])) == "two\nlines"


def test_members_learn_who_they_are(cluster):
    filled_in = "%{rank}/%{size} %{node} %{job}"
    line = f"sh echo {filled_in} $UEM_RANK/$UEM_SIZE $UEM_NODE $UEM_JOB $UEM_NODES $X"
    job = run(cluster, "env X=x%{rank}", line, on="name=a,b/num=2")
    assert cluster.read(f"proc/{job}/stdout").splitlines() == [
        f"0/2 a {job} 0/2 a {job} a,b x0",
        f"1/2 b {job} 1/2 b {job} a,b x1",
    ]
    assert len(set(output(cluster, "exec echo %{mac}", on="num=4").split())) == 4


def test_procs_and_threads_divide_the_cpus(cluster):
    commands = "procs 2", "threads 2", "sh echo $UEM_RANK $UEM_NODE $OMP_NUM_THREADS"
    job = run(cluster, *commands, on="name=a,b/num=2/cpus=4")
    assert cluster.read(f"proc/{job}/stdout") == "0 a 2\n1 a 2\n2 b 2\n3 b 2\n"
    with pytest.raises(OSError, match="takes 6 CPUs on each node, and 4 are reserved"):
        cluster.start("procs 2", "threads 3", on="cpus=4")
    job = run(cluster, "procs 5", "sh echo ran", on="cpus=all", directory="queue")
    info = cluster.info(f"proc/{job}")
    assert (info["state"], info["exit"], cluster.read(f"proc/{job}/stdout")) == (
        "failed",
        "126",
        "",
    )
    assert "takes 5 CPUs on each node, and 4 are reserved" in info["reason"]


@pytest.mark.parametrize(
    ("commands", "number", "status", "cause"),
    [
        (["exec no-such-program"], errno.ENOENT, 127, "no-such-program"),
        (["exec /etc/passwd"], errno.EACCES, 126, "/etc/passwd"),
        (["dir /missing/dir", "exec true"], errno.ENOENT, 126, "/missing/dir"),
        (["stdout missing/dir/out", "exec true"], errno.ENOENT, 126, "missing/dir/out"),
    ],
)
@pytest.mark.parametrize("on", ["", "num=3"])
def test_a_program_that_cannot_start_fails_the_write_and_ends_the_job(
    cluster, commands, number, status, cause, on
):
    job = cluster.start(on=on)
    with pytest.raises(OSError, match=cause) as refusal:
        cluster.write(f"proc/{job}/ctl", "".join(f"{line}\n" for line in commands))
    assert refusal.value.errno == number
    assert cluster.wait(job) == status
    assert cause in cluster.info(f"proc/{job}")["reason"]
    assert cluster.read(f"proc/{job}/stdout") == ""


def test_a_time_limit_ends_a_job_and_an_allocation(cluster):
    job = cluster.start("exec sleep 60", on="time=0.3s", directory="queue")
    allocation = cluster.start(on="time=0.3s")
    assert cluster.wait(job) == cluster.wait(allocation) == 124
    assert cluster.info(f"proc/{job}")["state"] == "timeout"


def test_failfast_names_the_rank_and_ends_the_rest(cluster):
    job = cluster.start("failfast", "sh [ $UEM_RANK = 1 ] && exit 3; sleep 60", on="num=3")
    assert cluster.wait(job) == 3
    reason = cluster.info(f"proc/{job}")["reason"]
    assert "rank 1" in reason and "status 3" in reason
    assert cluster.info(f"proc/{job}/0")["state"] == "killed"


def test_without_failfast_a_group_runs_on_and_gives_its_highest_status(cluster):
    job = cluster.start("sh exit $((2 - UEM_RANK))", on="num=3")
    assert cluster.wait(job) == 2
    assert [cluster.wait(f"{job}/{rank}") for rank in range(3)] == [2, 1, 0]


def test_kill_leaves_no_descendant(cluster):
    job = cluster.start("sh (setsid sleep 600 & echo $!; sleep 600) & sleep 600")
    grandchild = psutil.Process(int(eventually(lambda: cluster.read(f"proc/{job}/log/stdout"))))
    cluster.write(f"proc/{job}/ctl", "kill\n")
    assert cluster.wait(job) == 143
    assert is_gone(grandchild)
    assert cluster.info(f"proc/{job}")["state"] == "killed"


@pytest.mark.parametrize(
    ("directory", "on", "commands"),
    [
        ("cloud", "", []),
        ("queue", "", []),
        ("queue", "os=plan9", ["exec true"]),
        ("queue", "num=4", ["exec sleep 60"]),
        ("cloud", "num=4", ["exec sleep 60", "stop"]),
    ],
)
def test_kill_ends_a_job_in_every_state(cluster, directory, on, commands):
    job = cluster.start(*commands, "kill", on=on, directory=directory)
    assert cluster.wait(job) == 143
    assert cluster.info(f"proc/{job}")["state"] == "killed"
    assert cluster.read(f"proc/{job}/stdout") == ""
    assert cluster.wait(cluster.start("exec true", on="num=4/cpus=all")) == 0
    cluster.write(f"proc/{job}/ctl", "kill\n")


def test_stop_start_and_signal(cluster):
    job = cluster.start("sh trap 'exit 7' USR1; echo $$; while :; do sleep 600 & wait; done")
    shell = psutil.Process(int(eventually(lambda: cluster.read(f"proc/{job}/log/stdout"))))
    cluster.write(f"proc/{job}/ctl", "stop\n")
    assert cluster.info(f"proc/{job}")["state"] == "stopped"
    eventually(lambda: shell.status() == psutil.STATUS_STOPPED)
    cluster.write(f"proc/{job}/ctl", "start\n")
    assert cluster.info(f"proc/{job}")["state"] == "running"
    cluster.write(f"proc/{job}/ctl", "signal sigusr1\n")
    assert cluster.wait(job) == 7


def test_one_member_can_be_killed(cluster):
    job = cluster.start("exec cat", on="num=2")
    cluster.write(f"proc/{job}/1/ctl", "kill\n")
    assert cluster.wait(f"{job}/1") == 143
    assert cluster.info(f"proc/{job}")["state"] == "running"
    cluster.write(f"proc/{job}/ctl", "eof\n")
    assert (cluster.wait(f"{job}/0"), cluster.wait(job)) == (0, 143)


def test_retry_runs_a_failed_command_again_with_its_input(cluster):
    mark = cluster.scratch / "tried"
    job = cluster.start("retry 2", f"sh cat; mkdir {mark} 2>&- && exit 1; exit 0")
    cluster.write(f"proc/{job}/stdin", "x")
    assert cluster.read(f"proc/{job}/stdout") == "xx"
    assert (cluster.wait(job), cluster.info(f"proc/{job}")["attempt"]) == (0, "2")
    assert output(cluster, "retry 2", "sh echo again; exit 1") == "again\n" * 3


def test_events_replay_from_submission_and_hide_the_environment(cluster):
    job = cluster.start("env SECRET=swordfish", "tag name=mine", "exec true")
    text = cluster.read(f"proc/{job}/events")
    names = [json.loads(line)["event"] for line in text.splitlines()]
    assert names[0] == "submitted" and names[-3:] == ["started", "exited", "ended"]
    assert "swordfish" not in text + cluster.read(f"proc/{job}/info")


def test_history_outlasts_the_directory(cluster):
    job = run(cluster, "tag name=brief", "sh exit 4", via="c")
    cluster.write(f"proc/{job}/ctl", "release\n")
    with pytest.raises(FileNotFoundError, match="released"):
        cluster.info(f"proc/{job}")
    text = eventually(lambda: cluster.read("history"), lambda text: f'"{job}"' in text)
    (line,) = (it for it in map(json.loads, text.splitlines()) if it["id"] == job)
    assert (line["name"], line["exit"], line["state"]) == ("brief", 4, "failed")
    eventually(lambda: list(cluster.dir.glob(f"*/state/members/{job}-*")), lambda files: not files)


@pytest.mark.parametrize(
    ("commands", "shown"),
    [
        (["caller '' 022"], "~"),
        (["caller '' 022", "dir sub"], "~/sub"),
        (["caller /usr 022", "dir lib"], "/usr/lib"),
        (["caller /usr 022", "dir /etc"], "/etc"),
    ],
)
def test_info_says_where_a_job_starts(cluster, commands, shown):
    assert cluster.info(f"proc/{cluster.start(*commands, directory='queue')}")["dir"] == shown


def test_a_held_job_goes_with_its_handle_unless_detached(cluster):
    with cluster.connect() as api:
        held, detached = api.allocate("name=a/cpus=3"), api.allocate("name=a")
        held.exec("sleep", "600")
        detached.exec("sleep", "600")
        detached.detach()
        held.close()
        assert cluster.info("nodes/a")["cpus_free"] == "3"
    assert held.id not in cluster.ls("proc")
    assert cluster.info(f"proc/{detached.id}")["state"] == "running"


def test_a_write_only_clone_runs_with_no_input_and_a_failed_one_holds_nothing(cluster):
    cluster.write("cloud/name=d/clone", "tag name=blind\nexec cat\n")
    (job,) = (name for name in cluster.ls("proc/query/name=blind") if "." in name)
    assert cluster.wait(job) == 0
    with pytest.raises(OSError, match="did you mean 'exec'"):
        cluster.write("cloud/name=d/clone", "exce true\n")
    assert cluster.info("nodes/d")["cpus_free"] == "4"


def test_a_job_starts_jobs_through_its_own_node(cluster):
    with cluster.connect() as api:
        result = api.run([UEM, "run", "--on", "name=d", "--", "printenv", "UEM_JOB"], on="name=c")
    assert result.stdout.startswith(b"c."), result
