"""A server is killed under its clients and started again. They go on from where they were."""

import errno
import hashlib
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import UEM, SharedCluster, finish
from harness.waiting import eventually
from uemfs.ninep.blocking import AttachedTree

# The server that the client talks to, and the one that is killed. Jobs run on a.
OUTAGES = pytest.mark.parametrize(("via", "victim"), [("root", "root"), ("root", "a"), ("a", "a")])


@pytest.fixture(scope="module")
def site():
    with SharedCluster("name=a cpus=2", mount=False) as cluster:
        yield cluster


@OUTAGES
def test_run_passes_every_byte_once_in_both_directions(site, via, victim):
    data = random.Random(0).randbytes(24_000_000)
    run = site.spawn(UEM, "run", "sh", "-c", "cat; exit 7", via=via, text=False)

    def feed():
        with run.stdin:
            run.stdin.write(data)

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(feed)
            seen = hashlib.md5(run.stdout.read(3_000_000))
            site.restart(victim)
            seen.update(run.stdout.read())
            assert (run.stderr.read(), run.wait()) == (b"", 7)
        finally:
            run.kill()
    assert seen.digest() == hashlib.md5(data).digest()


@OUTAGES
def test_wait_and_logs_see_a_job_that_ended_meanwhile(site, via, victim, tmp_path):
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    script = f"echo before; cat {gate}; echo last >&2; exit 5"
    job = site.uem("submit", "sh", "-c", script, via=via).stdout.strip()
    logs, wait = (site.spawn(UEM, *line, job, via=via) for line in (["logs", "-f"], ["wait"]))
    assert logs.stdout.readline() == "before\n"
    site.await_blocked(f"{job}/wait", via=via)
    site.kill(victim)
    gate.write_text("meanwhile\n")
    site.restart(victim)
    followed = finish(logs)
    assert (followed.stdout, followed.stderr) == ("meanwhile\n", "last\n")
    finish(wait, 5)


def test_run_that_waits_for_nodes_starts_its_command_once(site, tmp_path):
    blocker = site.start("exec cat", on="cpus=all")
    script = f"echo ran >> {tmp_path}/runs"
    run = site.spawn(UEM, "run", "sh", "-c", script, stdin=subprocess.DEVNULL)
    site.await_blocked("clone")
    site.restart("root")
    eventually(lambda: site.write(f"proc/{blocker}/ctl", "eof\n") or True)
    finish(run)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_the_apis_run_waits_through_a_restart_and_starts_its_command_once(site, tmp_path):
    blocker = site.start("exec cat", on="cpus=all")
    with site.connect() as api, ThreadPoolExecutor() as pool:
        result = pool.submit(api.run, ["sh", "-c", f"echo ran | tee -a {tmp_path}/runs"])
        eventually(lambda: api.jobs("state=queued"))
        site.restart("root")
        eventually(lambda: site.write(f"proc/{blocker}/ctl", "eof\n") or True)
        assert result.result() == (0, b"ran\n", b"")
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize("lines_obeyed", [2, 3])  # of caller, once and exec
def test_a_submission_cut_at_any_line_runs_once_and_outlives_its_client(
    site, tmp_path, monkeypatch, lines_obeyed
):
    def write_and_lose_the_server(root, path, data):
        monkeypatch.undo()
        root.open(path, os.O_RDWR).write(b"".join(data.splitlines(keepends=True)[:lines_obeyed]))
        site.restart("root")
        raise ConnectionResetError

    with site.connect() as api:
        blocker = api.submit(["sleep", "600"], on="cpus=all")
        monkeypatch.setattr(AttachedTree, "exchange", write_and_lose_the_server)
        job_id = api.submit(["sh", "-c", f"echo ran >> {tmp_path}/runs"]).id
    with site.connect() as api:
        api.job(blocker.id).release()
        assert api.job(job_id).wait() == 0
        api.job(job_id).release()
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_held_job_is_held_again(site):
    with site.connect() as api:
        job = api.allocate()
        job.exec("cat")
        site.restart("root")
        job.feed(b"still here\n", end=False)
        assert next(job.stream()) == b"still here\n"
    eventually(lambda: job.id not in site.ls("proc"))


def test_patience_runs_out_and_a_later_return_is_still_noticed(site):
    with site.connect(patience_s=0.1) as api:
        site.kill("root")
        try:
            with pytest.raises(OSError, match="has not come back") as caught:
                api.nodes()
            assert caught.value.errno == errno.EHOSTDOWN
        finally:
            site.restart("root")
        assert api.run(["echo", "back"]).stdout == b"back\n"
