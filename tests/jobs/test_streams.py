"""Standard input and output."""

import errno
import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import Cluster
from harness.waiting import eventually


def test_binary_data_passes_through_whole(cluster):
    data = random.Random(1).randbytes(30 << 20)
    with cluster.connect("d") as api:
        result = api.run(["cat"], on="name=a", input=data)
    assert hashlib.sha256(result.stdout).digest() == hashlib.sha256(data).digest()


def test_input_reaches_every_member_and_may_come_before_the_command(cluster):
    job = cluster.start(on="num=3")
    cluster.write(f"proc/{job}/stdin", "one two\n", append=True)
    cluster.write(f"proc/{job}/ctl", "exec wc -w\n")
    cluster.write(f"proc/{job}/stdin", "three\n", via="b")
    assert cluster.read(f"proc/{job}/stdout") == "3\n" * 3
    with pytest.raises(BrokenPipeError):
        cluster.write(f"proc/{job}/stdin", "late\n")


def test_members_may_have_an_input_each(cluster):
    job = cluster.start("exec cat", on="num=2")
    cluster.write(f"proc/{job}/1/stdin", "second")
    assert cluster.read(f"proc/{job}/1/stdout") == "second"
    with pytest.raises(OSError, match="or each by its own"):
        cluster.write(f"proc/{job}/stdin", "both")
    cluster.write(f"proc/{job}/0/stdin", "first")
    cluster.wait(job)
    assert cluster.read(f"proc/{job}/stdout") == "first\nsecond\n"


def test_a_queued_job_has_empty_input(cluster):
    job = cluster.start("exec wc -c", directory="queue")
    assert cluster.read(f"proc/{job}/stdout") == "0\n"


def test_a_writer_hears_when_the_program_stops_reading(cluster):
    job = cluster.start("sh exec <&-; sleep 600")
    with pytest.raises(BrokenPipeError):
        cluster.write(f"proc/{job}/stdin", (b"x" * (1 << 20) for _ in range(100)))


def test_a_groups_lines_are_whole_and_the_same_for_every_reader(cluster):
    script = "sh seq -f $UEM_RANK-%g 60000; head -c 700000 /dev/zero | tr '\\0' $UEM_RANK"
    job = cluster.start(script, on="num=3")
    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(lambda via: cluster.read(f"proc/{job}/stdout", via), "abd")
    assert others == [first, first] and cluster.read(f"proc/{job}/log/stdout") == first
    for rank in "012":
        expected = [*(f"{rank}-{number}" for number in range(1, 60001)), rank * 700000]
        assert [line for line in first.splitlines() if line[0] == rank] == expected
        assert cluster.read(f"proc/{job}/{rank}/stdout") == "\n".join(expected)


@pytest.mark.parametrize("num", [1, 2])
def test_label_leads_each_line_with_the_rank(cluster, num):
    job = cluster.start("label", r"sh printf 'a\n\nb'; echo e >&2", on=f"num={num}")
    cluster.wait(job)
    assert cluster.read(f"proc/{job}/stdout") == "".join(
        f"{rank}: a\n{rank}: \n{rank}: b\n" for rank in range(num)
    )
    assert cluster.read(f"proc/{job}/stderr") == "".join(f"{rank}: e\n" for rank in range(num))


@pytest.mark.parametrize("num", [1, 2])
def test_log_files_never_block_and_have_a_size(cluster, num):
    job = cluster.start(on=f"num={num}")
    assert cluster.read(f"proc/{job}/log/stdout") == ""
    cluster.write(f"proc/{job}/ctl", "sh echo so far; sleep 600\n")
    eventually(lambda: cluster.read(f"proc/{job}/log/stdout") == "so far\n" * num)
    assert (cluster.root / f"proc/{job}/log/stdout").stat().st_size == 7 * num


def test_named_files_bypass_the_spool(cluster):
    (cluster.scratch / "in").write_text("text\n")
    commands = f"dir {cluster.scratch}", "stdin in", "stdout out.%{rank}", "stderr all"
    job = cluster.start(*commands, "sh cat; echo $UEM_RANK >&2", on="num=2")
    assert cluster.wait(job) == 0
    assert cluster.read(f"proc/{job}/stdout") == ""
    assert (cluster.scratch / "out.1").read_text() == "text\n"
    assert sorted((cluster.scratch / "all").read_text().split()) == ["0", "1"]


@pytest.fixture(scope="module")
def small():
    settings = {"spool_quota": "100K", "idle_release": "0.7s"}
    with Cluster("name=a", "name=b", settings=settings, mount=False) as cluster:
        yield cluster


def start_held(cluster, *commands, on=""):
    """Held until it has its command, so that it is never idle."""
    with cluster.connect() as api, api.allocate(on) as job:
        for line in commands:
            job.ctl(*line.split())
        job.detach()
    return job.id


def test_at_the_quota_a_job_fails_and_says_so(small):
    job = start_held(small, "exec yes")
    assert small.wait(job) == 143
    info = small.info(f"proc/{job}")
    assert info["state"] == "failed" and "spool_quota of 102400 bytes" in info["reason"]
    assert small.read(f"proc/{job}/stdout").startswith("y\n" * 51200)


def test_at_the_quota_a_transient_job_waits_and_says_so(small):
    job = start_held(small, "transient", "exec yes")
    small.await_info(f"proc/{job}", blocked="stdout", state="running")
    small.write(f"proc/{job}/ctl", "kill\n")
    assert small.wait(job) == 143
    assert "blocked" not in small.info(f"proc/{job}")
    assert small.read(f"proc/{job}/stdout").startswith("y\n" * 51200)


@pytest.mark.parametrize("num", [1, 2])
def test_transient_output_passes_the_quota_and_is_dropped_once_read(small, num):
    job = start_held(small, "transient", "exec seq 200000", on=f"num={num}")
    assert len(small.read(f"proc/{job}/stdout").splitlines()) == 200000 * num
    with pytest.raises(OSError, match="transient") as refusal:
        small.read(f"proc/{job}/stdout")
    assert refusal.value.errno == errno.ERANGE


def test_an_idle_allocation_is_released_unless_held_or_in_use(small):
    with small.connect() as api, api.allocate("name=a") as held:
        with api.allocate("name=b") as allocation:
            outer = allocation.id
            inner = start_held(small, "exec cat", on=f"in={outer}")
            allocation.detach()
        idle = small.start()
        eventually(lambda: idle not in small.ls("proc"))
        assert {held.id, outer} <= set(small.ls("proc"))
        small.write(f"proc/{inner}/ctl", "eof\n")
        eventually(lambda: outer not in small.ls("proc"))
        assert held.info()["state"] == "new"
    small.await_idle()


def test_output_that_is_merged_after_the_end_comes_in_whole_lines(cluster):
    lines = "case %{rank} in 0) printf 'a\\nb';; 1) echo c;; 2) seq 100000;; esac"
    job = cluster.start(f"sh {lines}", on="num=3")
    assert cluster.wait(job) == 0
    numbers = "".join(f"{number}\n" for number in range(1, 100001))
    assert cluster.read(f"proc/{job}/stdout") == f"a\nb\nc\n{numbers}"
