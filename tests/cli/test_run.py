"""`uem run` is like running the command here."""

import os
import signal
import subprocess

import psutil
import pytest

from harness.cluster import UEM, finish
from harness.waiting import eventually
from uemfs.daemon.local.processes import is_gone


def running(cluster, script, *options, **how):
    """`uem run` of a script that begins by printing its pid, and that process."""
    run = cluster.spawn(UEM, "run", *options, "sh", "-c", script, **how)
    return run, psutil.Process(int(run.stdout.readline()))


def test_streams_status_and_setting(cluster):
    script = 'sort; pwd; echo "$COLOUR" >&2; exit 3'
    done = cluster.uem("run", "sh", "-c", script, input="b\na\n", env={"COLOUR": "red"}, status=3)
    assert (done.stdout, done.stderr) == (f"a\nb\n{cluster.scratch}\n", "red\n")


def test_arguments_arrive_unchanged(cluster):
    words = ["a b", "", "$HOME", "x && y", "--on", "--", "\n", "caf\udce9"]
    assert cluster.uem("run", "printf", "%s|", *words).stdout.split("|")[:-1] == words


def test_a_group_shares_the_input_and_labels_its_output(cluster):
    line = ["--on", "lwkcpus=12", "--on", "num=2", "--label", "sed", "s/^/%{rank} got /"]
    printed = cluster.uem("run", *line, input="it\n").stdout
    assert sorted(printed.splitlines()) == ["0: 0 got it", "1: 1 got it"]


@pytest.mark.parametrize("redirection", ["< /dev/null", "<&-"])
def test_no_input(cluster, redirection):
    assert finish(cluster.spawn("sh", "-c", f"uem run wc -c {redirection}")).stdout == "0\n"


def test_it_does_not_wait_for_input_that_nobody_reads(cluster):
    assert cluster.spawn(UEM, "run", "true").wait(30) == 0


def test_inside_the_mount_it_runs_at_home(cluster):
    assert cluster.sh("cd cloud/os=mos; uem run pwd") == os.path.expanduser("~") + "\n"


def test_a_job_starts_jobs(cluster):
    inner = ["uem", "run", "--on", "name=b", "printenv", "UEM_NODE"]
    assert cluster.uem("run", "--on", "name=a", *inner).stdout == "b\n"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["no-such-program"], 127, "no-such-program"),
        (["--on", "num=2", "no-such-program"], 127, "no-such-program"),
        (["/etc/passwd"], 126, "/etc/passwd"),
        (["--on", "time=0.2s", "sleep", "60"], 124, "time"),
        (["sh", "-c", "kill -SEGV $$"], 139, "Segmentation fault"),
        (["--on", "time=5", "true"], 1, "time=5"),
        (["--on", "os=mos,num=2", "true"], 1, "put a / between terms"),
        (["--on", "os=mos num=2", "true"], 1, "put a / between terms"),
        (["--now", "--on", "os=mos/num=4", "true"], 1, "4 are needed"),
        (["--now", "--on", "os=plan9", "true"], 1, "os=plan9"),
        (
            ["--failfast", "--on=num=3", "sh", "-c", "[ $UEM_RANK = 1 ] && exit 3; sleep 600"],
            3,
            "1",
        ),
    ],
)
def test_a_failure_has_its_status_and_one_line(cluster, arguments, status, cause):
    done = cluster.uem("run", *arguments, status=status)
    assert (done.stdout, done.stderr.count("\n")) == ("", 1), done.stderr
    assert cause in done.stderr


def test_it_says_why_it_waits(cluster):
    blocker = cluster.start("exec cat", on="name=d/cpus=all")
    busy, impossible = (
        cluster.spawn(UEM, "run", "--on", terms, "echo", "ran") for terms in ("name=d", "gpus=99")
    )
    assert "cpus" in busy.stderr.readline()
    assert "gpus=99" in impossible.stderr.readline()
    impossible.send_signal(signal.SIGINT)
    assert finish(impossible, -signal.SIGINT).stderr == ""
    cluster.write(f"proc/{blocker}/ctl", "eof\n")
    assert finish(busy).stdout == "ran\n"
    eventually(lambda: "gpus=99" not in cluster.uem("ps", "--json", "state=new,queued").stdout)


@pytest.mark.parametrize("name", ["INT", "TERM", "HUP", "USR1"])
def test_signals_are_passed_on(cluster, name):
    run, _ = running(cluster, f"trap 'echo {name}; exit 9' {name}; echo $$; sleep 600 & wait")
    run.send_signal(signal.Signals[f"SIG{name}"])
    assert finish(run, 9).stdout == f"{name}\n"


def test_a_second_ctrl_c_kills(cluster):
    run, job = running(cluster, "trap 'echo no' INT; echo $$; while :; do sleep 600 & wait; done")
    run.send_signal(signal.SIGINT)
    assert run.stdout.readline() == "no\n"
    run.send_signal(signal.SIGINT)
    finish(run, -signal.SIGINT)
    eventually(lambda: is_gone(job))


def test_ctrl_z_stops_the_job_too(cluster):
    run, job = running(cluster, "echo $$; exec cat")
    run.send_signal(signal.SIGTSTP)
    eventually(lambda: job.status() == psutil.Process(run.pid).status() == psutil.STATUS_STOPPED)
    run.send_signal(signal.SIGCONT)
    assert finish(run, input="on again\n").stdout == "on again\n"


def test_the_job_dies_with_it(cluster):
    run, job = running(cluster, "echo $$; exec sleep 600")
    run.kill()
    eventually(lambda: is_gone(job))
    cluster.await_idle()


def test_a_closed_pipe_ends_the_job(cluster):
    script = "uem run yes | head -n 1; echo ${PIPESTATUS[0]}"
    done = finish(cluster.spawn("bash", "-c", script))
    assert (done.stdout, done.stderr) == ("y\n141\n", "")
    cluster.await_idle()


def test_ctrl_c_ends_a_flood_from_four_members(cluster):
    run = cluster.spawn(UEM, "run", "--on", "num=4", "yes", stdin=subprocess.DEVNULL, text=False)
    assert run.stdout.read(20_000_000) == b"y\n" * 10_000_000
    assert cluster.uem("nodes").stdout.count(" up ") == 4
    assert max(daemon.memory_info().rss for daemon in cluster.daemons().values()) < 200e6
    run.send_signal(signal.SIGINT)
    while run.stdout.read(1 << 20):
        pass
    assert (run.wait(), run.stderr.read()) == (-signal.SIGINT, b"")
    cluster.await_idle()


@pytest.mark.parametrize("command", ["run", "run --stage", "up --no-mount --"])
def test_a_script_that_is_not_executable(cluster, command):
    (cluster.scratch / "plain").write_text("#!/bin/sh\n")
    assert "`chmod +x`" in cluster.uem(*command.split(), "./plain", input="", status=126).stderr
