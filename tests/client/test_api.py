"""The Python API, on real daemons."""

import errno
import hashlib
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import uemfs
from harness.cluster import finish
from harness.waiting import eventually

AWKWARD_WORDS = ["a b", "", "$HOME", "x && y", "it's", "two\nlines", "caf\udce9", "-n", "#", "%d"]


@pytest.fixture(params=["root"])
def api(request, cluster):
    with cluster.connect(request.param) as api:
        yield api


def refusal(number, action, *arguments, **options):
    with pytest.raises(OSError) as caught:
        action(*arguments, **options)
    assert caught.value.errno == number, caught.value
    return caught.value.strerror


def test_connect_follows_uem_addr(cluster, monkeypatch):
    monkeypatch.setenv("UEM_ADDR", cluster.socket("c"))
    with uemfs.connect() as api:
        assert b"name=c\n" in api.read("info")


@pytest.mark.parametrize("api", ["root", "a", "d"], indirect=True)
def test_run_gives_all_and_leaves_no_job(api):
    before = set(api.ls("proc"))
    result = api.run(["sh", "-c", "sort; echo $UEM_NODE >&2; exit 3"], on="name=a", input=b"b\na\n")
    assert result == (3, b"a\nb\n", b"a\n")
    assert set(api.ls("proc")) <= before


def test_each_word_arrives_unchanged(api):
    printed = api.run(["printf", "%s\\0", *AWKWARD_WORDS]).stdout
    assert os.fsdecode(printed).split("\0")[:-1] == AWKWARD_WORDS


def test_much_data_in_and_out_of_both_streams(api):
    data = random.Random(0).randbytes(30_000_000)
    result = api.run(["sh", "-c", "tee /dev/stderr"], input=data)
    assert result.exit == 0
    assert {hashlib.md5(it).digest() for it in result[1:]} == {hashlib.md5(data).digest()}


def test_a_short_group_loses_no_line_to_dropping(api):
    """Members end while their output is being merged, and `run` has what was read dropped."""
    for _ in range(30):
        assert api.run(["sed", "p"], on="num=4", input=b"x\n") == (0, b"x\n" * 8, b"")


def test_input_need_not_be_read_and_none_is_empty(api):
    assert api.run(["true"], input=bytes(20_000_000)) == (0, b"", b"")
    assert api.run(["cat"]) == (0, b"", b"")


def test_a_job_starts_as_the_program_would(api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "dark\ngreen")
    before = os.umask(0o027)
    try:
        printed = api.run(["sh", "-c", 'pwd; umask; echo "$COLOUR"']).stdout
    finally:
        os.umask(before)
    assert printed.decode() == f"{tmp_path}\n0027\ndark\ngreen\n"


def test_a_submitted_job_outlives_its_connection(cluster, api, tmp_path):
    with cluster.connect() as first:
        argv = ["sh", "-c", "echo $UEM_NODE; echo oops >&2"]
        job_id = first.submit(argv, on="lwkcpus=12/num=2", name="pair", stderr=os.devnull).id
    job = api.job(job_id)
    assert (job.wait(), sorted(job.stdout().split()), job.stderr()) == (0, [b"a", b"b"], b"")
    assert [info["id"] for info in api.jobs("name=pair")] == [job_id]
    job.release()
    assert api.jobs("name=pair") == []
    assert job_id in refusal(errno.ENOENT, job.info)


def test_a_held_job_step_by_step(api):
    with api.allocate("cpus=2/name=d") as job:
        assert (job.info()["state"], job.info()["nodes"]) == ("new", "d")
        job.ctl("env", "GREETING=hello")
        job.exec("sh", "-c", "echo $GREETING; cat")
        refusal(errno.EBUSY, job.exec, "true")
        stream = job.stream()
        assert next(stream) == b"hello\n"
        job.feed(b"one\n", end=False)
        assert next(stream) == b"one\n"
        assert b"".join(job.stream(follow=False)) == b"hello\none\n"
        refusal(errno.ETIMEDOUT, job.wait, timeout_s=0.01)
        job.feed([b"two", b"\n"])
        assert (b"".join(stream), job.wait()) == (b"two\n", 0)
        refusal(errno.EPIPE, job.feed, b"three\n")
        assert b"".join(job.stream("events")).endswith(b"\n")
    refusal(errno.ENOENT, job.info)


def test_closing_ends_held_jobs_and_spares_detached_ones(cluster, api):
    with cluster.connect() as holder:
        held, detached = holder.allocate(), holder.allocate()
        for job in (held, detached):
            job.exec("sleep", "600")
        detached.detach()
    eventually(lambda: held.id not in api.ls("proc"))
    assert api.job(detached.id).info()["state"] == "running"
    api.job(detached.id).kill()
    assert api.job(detached.id).wait() == 143


def test_a_program_exits_with_a_stream_half_read_and_a_thread_blocked(cluster):
    program = """
import threading, uemfs
cluster = uemfs.connect()
job = cluster.allocate()
job.exec("sh", "-c", "echo first; cat")
stream = job.stream()
next(stream)
threading.Thread(target=job.wait, daemon=True).start()
input()
"""
    child = cluster.spawn(sys.executable, "-c", program)
    cluster.await_blocked("/wait")
    finish(child, input="\n")
    cluster.await_idle()


def test_allocate_waits_or_refuses(cluster, api):
    with ThreadPoolExecutor() as pool:
        with api.allocate("name=d/cpus=all"):
            assert "cpus" in refusal(errno.ENOENT, api.allocate, "name=d", wait=False)
            assert api.shortfall("name=d") == ""
            later = pool.submit(api.run, ["echo", "at last"], on="name=d")
            cluster.await_blocked("name=d/.run")
        assert later.result().stdout == b"at last\n"


def test_refusals_name_their_cause_and_leave_nothing(cluster, api, tmp_path):
    before = set(api.ls("proc"))
    assert "no-such-program" in refusal(errno.ENOENT, api.run, ["no-such-program"])
    assert "time=5" in refusal(errno.EINVAL, api.submit, ["true"], on="time=5")
    assert "NUL" in refusal(errno.EINVAL, api.submit, ["echo", "a\0b"])
    assert "lwkcpus=99" in api.shortfall("os=mos/lwkcpus=99")
    assert "job id" in refusal(errno.EINVAL, api.job, "../nodes/a")
    with pytest.raises(TypeError, match="list of words"):
        api.run("echo hello")
    assert set(api.ls("proc")) <= before
    assert all(node["cpus_free"] == "4" for node in api.nodes())


def test_queries_and_files(api):
    assert [node["name"] for node in api.nodes("os=mos/lwkcpus=..8")] == ["c"]
    assert api.nodes("os=plan9") == []
    job = api.read("cloud/name=b/clone").decode().strip()
    api.write(f"proc/{job}/ctl", "tag 'note=a\tb\\c'\nexec cat\n")
    api.write(f"proc/{job}/stdin", "one\n", append=True)
    api.write(f"proc/{job}/stdin", [b"two", b"\n"])
    assert b"".join(api.stream(f"proc/{job}/stdout")) == b"one\ntwo\n"
    assert api.job(job).info()["note"] == "a\tb\\c"


def test_more_threads_than_cpus_share_one_connection(api):
    with ThreadPoolExecutor(40) as pool:
        results = pool.map(lambda number: api.run(["echo", str(number)]), range(80))
        assert [int(result.stdout) for result in results] == list(range(80))
