"""Towards signals and failing output, every command behaves as a local one does."""

import os
import signal
import subprocess
import sys
import termios
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1

import psutil
import pytest

from harness.cluster import UEM, finish
from harness.terminal import Window
from harness.waiting import eventually
from uemfs.client.executor.launch import command as worker_command
from uemfs.daemon.local.processes import is_gone
from uemfs.push.launch import _rank_command

SLEEPER = "echo $$ > pid.new; mv pid.new pid; exec sleep 600"


def sleeper(directory, name="sleep"):
    """The process, once it waits. A shell that is on its way there can lose a signal."""
    process = psutil.Process(eventually(lambda: int((directory / "pid").read_text())))
    eventually(lambda: (process.name(), process.status()) == (name, psutil.STATUS_SLEEPING))
    return process


def catches(pid, number):
    mask = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def live_jobs(cluster):
    with cluster.connect() as api:
        return api.jobs("state=new,queued,running,stopped")


def mapping(cluster, directory, *options, **how):
    """`uem map`, once its first task's output has been taken, and its second task."""
    child = cluster.spawn(UEM, "map", "-j1", *options, cwd=directory, **how)
    print(f"echo one; echo taken >&2\n{SLEEPER}", file=child.stdin, flush=True)
    assert child.stderr.readline() == "taken\n"
    return child, sleeper(directory)


@pytest.mark.parametrize("number", [SIGTERM, SIGHUP, SIGQUIT, SIGUSR1])
def test_map_fills_its_output_file_and_dies_by_the_signal(cluster, tmp_path, number):
    child, task = mapping(cluster, tmp_path, "-o", "results")
    child.send_signal(number)
    child.send_signal(number)  # as `timeout` does
    assert child.wait(30) == -number
    assert (tmp_path / "results").read_text() == "one\n"
    eventually(lambda: is_gone(task) and not live_jobs(cluster))


def test_an_interruption_before_the_input_is_read_keeps_earlier_results(cluster, tmp_path):
    arguments = "map", "-j1", "--resume", "journal", "-o", "results"
    cluster.uem(*arguments, input="echo one\necho two\n", cwd=tmp_path)
    child = cluster.spawn(UEM, *arguments, cwd=tmp_path)
    print(SLEEPER, file=child.stdin, flush=True)
    sleeper(tmp_path)
    child.terminate()
    assert (child.wait(30), (tmp_path / "results").read_text()) == (-SIGTERM, "one\ntwo\n")


def test_ctrl_z_stops_the_tasks_of_map_and_an_ignored_signal_stays_so(cluster, tmp_path):
    child, task = mapping(
        cluster, tmp_path, preexec_fn=lambda: signal.signal(SIGHUP, signal.SIG_IGN)
    )
    both = task, psutil.Process(child.pid)
    child.send_signal(SIGHUP)
    for last in [], [SIGTERM]:  # `fg`, and then `kill %1`
        child.send_signal(SIGTSTP)
        eventually(lambda: all(it.status() == psutil.STATUS_STOPPED for it in both))
        for number in *last, SIGCONT:
            child.send_signal(number)
        eventually(lambda: is_gone(task) or task.status() == psutil.STATUS_SLEEPING)
    assert child.wait(30) == -SIGTERM
    eventually(lambda: is_gone(task))


def test_a_signal_reaches_the_reducer(cluster, tmp_path):
    arguments = "map", "-j1", "--reduce", SLEEPER, "echo"
    child = cluster.spawn(UEM, *arguments, stdin=subprocess.DEVNULL, cwd=tmp_path)
    reducer = sleeper(tmp_path)
    child.terminate()
    assert child.wait(30) == -SIGTERM
    assert is_gone(reducer)


@pytest.mark.parametrize("command", ['run sh -c "$0"', 'map -j1 <<< "$0"', 'push -c "$0 | cat"'])
def test_ctrl_c_ends_a_shell_loop(cluster, tmp_path, command):
    task = f"sh -c '{SLEEPER}'"
    script = f"for n in 1 2; do uem {command}; echo went on; done"
    shell = cluster.spawn("bash", "-c", script, task, cwd=tmp_path)
    sleeper(tmp_path)
    os.killpg(shell.pid, SIGINT)
    assert finish(shell, -SIGINT).stdout == ""
    eventually(lambda: not live_jobs(cluster))


def interrupted_at_start(directory, word):
    """A PYTHONPATH with which a Python that has that word in its arguments gets SIGINT early."""
    (directory / "sitecustomize.py").write_text(
        f"import os, sys\nif {word!r} in str(sys.orig_argv): os.kill(os.getpid(), {SIGINT:d})"
    )
    return str(directory)


def test_ctrl_c_while_a_rank_of_push_starts(cluster, tmp_path):
    env = {"PYTHONPATH": interrupted_at_start(tmp_path, "push.rank")}
    arguments = "push", "--python", sys.executable, "--on", "num=1", "-c", "sleep 600 | cat"
    done = finish(cluster.spawn(UEM, *arguments, env=env), 128 + SIGINT)
    assert done.stderr.count("\n") == 1 and "Interrupt)" in done.stderr


@pytest.mark.parametrize("options", [[], ["--pty"]], ids=["spawned", "forked"])
@pytest.mark.parametrize("program", ["rank", "worker"])
def test_ctrl_c_while_our_python_starts_on_a_node(cluster, tmp_path, options, program):
    # Without -I, which would keep the test's hook out.
    rank = [word for word in _rank_command(None) if word != "-I"]
    argv = rank if program == "rank" else worker_command(sys.executable)
    env = {"PYTHONPATH": interrupted_at_start(tmp_path, "-P" if program == "worker" else "rank")}
    setting = f"os.environ.update({env!r})"  # only now, or `uem run` would get the signal too
    code = f"import os, sys; from uemfs.cli import main; {setting}; sys.exit(main())"
    child = cluster.spawn(sys.executable, "-c", code, "run", *options, *argv)
    done = finish(child, 128 + SIGINT)
    assert done.stdout == "" and done.stderr.count("\n") == 1 and "Interrupt)" in done.stderr


@pytest.mark.parametrize("module", ["uemfs.cli.dispatch", "uemfs.client.session"])
def test_ctrl_c_while_uem_imports(cluster, module):
    hook = f"lambda _, it: it[:1] == ({module!r},) and os.kill(os.getpid(), {SIGINT:d})"
    code = f"import os, sys; sys.addaudithook({hook}); from uemfs.cli import main; main()"
    assert finish(cluster.spawn(sys.executable, "-c", code, "run", "true"), -SIGINT).stderr == ""


@pytest.mark.parametrize(("command", "file"), [("wait", "wait"), ("logs -f", "stdout")])
def test_a_watcher_dies_by_ctrl_c_and_leaves_the_job_alone(cluster, command, file):
    job = cluster.start("exec sleep 600")
    child = cluster.spawn(UEM, *command.split(), job)
    cluster.await_blocked(f"{job}/{file}")
    child.send_signal(SIGINT)
    assert finish(child, -SIGINT).stderr == ""
    assert cluster.info(f"proc/{job}")["state"] == "running"


def ended_with_backlog(cluster, directory, script):
    """`uem run` of a job that TERM has ended, and whose output nobody has read."""
    child = cluster.spawn(UEM, "run", "sh", "-c", script, cwd=directory)
    sleeper(directory)
    eventually(lambda: catches(child.pid, SIGTERM))  # the job may run before `uem run` knows it
    child.terminate()
    eventually(lambda: not live_jobs(cluster))
    return child


@pytest.mark.parametrize(
    ("script", "status"),
    [
        (f"trap 'seq 200000; exit 3' TERM; sh -c '{SLEEPER}' & wait", 3),
        (f"seq 200000; {SLEEPER}", -SIGTERM),
    ],
)
def test_output_is_whole_after_a_signal(cluster, tmp_path, script, status):
    child = ended_with_backlog(cluster, tmp_path, script)
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(1.2)
    done = finish(child, status)
    assert (done.stdout.split() == list(map(str, range(1, 200001))), done.stderr) == (True, "")


def test_a_repeated_signal_drops_the_backlog_and_says_so(cluster, tmp_path):
    child = ended_with_backlog(cluster, tmp_path, f"seq 200000; {SLEEPER}")
    eventually(lambda: child.terminate() or child.poll())
    assert "cut short: dropped standard output after" in finish(child, -SIGTERM).stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run echo x > /dev/full", "No space"),
        ("run echo x >&-", "Bad file"),
        ("map -j1 echo <<< x > /dev/full", "No space"),
        ("push -c 'echo x | cat' > /dev/full", "No space"),
        ("cat info > /dev/full", "No space"),
        ("logs -f $(uem submit echo x) > /dev/full", "No space"),
        ("submit sleep 600 > /dev/full", "No space"),
    ],
)
def test_output_that_cannot_be_written_fails_the_command(cluster, line, cause):
    done = finish(cluster.spawn("bash", "-c", f"uem {line}"), 1)
    assert done.stderr.startswith(f"uem {line.split()[0]}: standard output: {cause}")
    eventually(lambda: not live_jobs(cluster))


def test_top_leaves_the_terminal_as_it_was(cluster):
    with Window(cluster, UEM, "top", term="xterm") as window:
        window.expect(b"Quit")
        window.child.terminate()
        window.expect(b"\x1b[?1049l")  # back from the alternate screen
        assert window.child.wait(30) == -SIGTERM
        assert termios.tcgetattr(window.device) == window.settings


def test_up_passes_signals_on_to_its_command(cluster, tmp_path):
    script = "trap 'exit 7' USR1; echo $$ > pid.new; mv pid.new pid; read line"
    child = cluster.spawn(UEM, "up", "--no-mount", "--", "bash", "-c", script, cwd=tmp_path)
    both = sleeper(tmp_path, "bash"), psutil.Process(child.pid)
    child.send_signal(SIGTSTP)
    eventually(lambda: all(it.status() == psutil.STATUS_STOPPED for it in both))
    child.send_signal(SIGCONT)
    child.send_signal(SIGUSR1)
    assert child.wait(60) == 7
