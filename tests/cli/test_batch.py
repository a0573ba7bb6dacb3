"""submit, status, wait, logs and kill."""

import json

import pytest

from harness.cluster import UEM, finish


def submit(cluster, *arguments):
    done = cluster.uem("submit", *arguments)
    assert done.stderr == ""
    return done.stdout.strip()


def test_a_job_from_submit_to_logs(cluster):
    job = submit(cluster, "--name", "two words", "sh", "-c", "cat; pwd; echo oops >&2; exit 3")
    logs = cluster.uem("logs", job)
    assert (logs.stdout, logs.stderr) == (f"{cluster.scratch}\n", "oops\n")
    assert cluster.uem("logs", "--stderr", job, via="d").stdout == "oops\n"
    assert f"{job} failed exit=3" in cluster.uem("wait", job, status=3).stderr
    assert cluster.uem("status", job).stdout == "failed exit=3\n"
    assert json.loads(cluster.uem("status", "--json", job).stdout)["name"] == "two words"


def test_wait_gives_the_highest_status(cluster):
    jobs = [submit(cluster, "sh", "-c", f"exit {status}") for status in (0, 7, 2)]
    assert cluster.uem("wait", jobs[0]).stderr == ""
    assert cluster.uem("wait", *jobs, status=7).stderr.count("\n") == 2


def test_output_to_files_and_retry(cluster, tmp_path):
    script = f"echo out; echo err >&2; ! mkdir {tmp_path}/tried 2> /dev/null"
    files = ["--stdout", tmp_path / "out", "--stderr", tmp_path / "err"]
    cluster.uem("wait", submit(cluster, "--retry", "1", *files, "sh", "-c", script))
    assert (tmp_path / "out").read_text().endswith("out\n")
    assert (tmp_path / "err").read_text().endswith("err\n")


def test_logs_of_a_running_job_then_signal_and_kill(cluster):
    script = "trap 'echo poked' USR1; echo ready; while :; do sleep 600 & wait; done"
    job = submit(cluster, "sh", "-c", script)
    follower = cluster.spawn(UEM, "logs", "-f", job)
    assert follower.stdout.readline() == "ready\n"
    assert cluster.uem("status", job).stdout == "running\n"
    so_far = cluster.uem("logs", job)
    assert so_far.stdout == "ready\n" and "has not ended" in so_far.stderr
    cluster.uem("kill", "-USR1", job)
    assert follower.stdout.readline() == "poked\n"
    assert "USR9" in cluster.uem("kill", "--signal", "USR9", job, status=1).stderr
    assert "root.999999" in cluster.uem("kill", "root.999999", job, status=1).stderr
    assert "killed" in cluster.uem("wait", job, status=143).stderr
    finish(follower)


def test_a_job_that_no_node_can_run_is_queued_with_a_warning(cluster):
    done = cluster.uem("submit", "--on", "lwkcpus=99", "true")
    job = done.stdout.strip()
    assert "lwkcpus=99" in done.stderr
    state, _, reason = cluster.uem("status", job).stdout.partition(" ")
    assert state == "queued" and "lwkcpus=99" in reason
    cluster.uem("wait", submit(cluster, "true"))
    cluster.uem("kill", job)
    assert "killed" in cluster.uem("wait", job, status=None).stderr
    assert cluster.uem("logs", job).stdout == ""


def test_a_missing_program_shows_at_wait(cluster):
    job = submit(cluster, "no-such-program")
    assert "no-such-program" in cluster.uem("wait", job, status=127).stderr


@pytest.mark.parametrize("command", ["status", "wait", "logs", "kill"])
def test_an_unknown_id_is_named(cluster, command):
    for job in ("root.999999", "nowhere.1", "12"):
        done = cluster.uem(command, job, status=1)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1)
        assert job.removesuffix(".1") in done.stderr


def test_wait_refuses_a_mistyped_id_before_it_waits(cluster):
    job = submit(cluster, "sleep", "600")
    assert "root.999999" in cluster.uem("wait", job, "root.999999", status=1).stderr
