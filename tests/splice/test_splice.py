"""`splice`, between the shared cluster's nodes."""

import errno
import hashlib
import random

import pytest

from harness.waiting import eventually


def spliced(cluster, descriptors="1 0", **options):
    """A sender on a and a receiver on b, neither with a command."""
    sender = cluster.start(on="name=a", **options)
    return sender, cluster.start(f"splice {sender} {descriptors}", on="name=b")


def tell(cluster, job, line):
    cluster.write(f"proc/{job}/ctl", f"{line}\n")


def test_a_shell_splices_by_path_and_nothing_is_spooled(cluster):
    data = random.Random(1).randbytes(5_000_000)
    (cluster.scratch / "spliced").write_bytes(data)
    printed = cluster.sh("""
        a=$(cat cloud/name=a/clone); b=$(cat cloud/name=b/clone)
        echo splice $UEM_ROOT/proc/$a/ 1 0 > proc/$b/ctl
        echo exec cat $SCRATCH/spliced > proc/$a/ctl
        echo exec sha256sum /dev/stdin > proc/$b/ctl
        cat proc/$b/stdout proc/$a/wait proc/$b/wait; wc -c < proc/$a/stdout
    """)
    assert printed.split() == [hashlib.sha256(data).hexdigest(), "/dev/stdin", "0", "0", "0"]


@pytest.mark.parametrize("text", ["", "no newline"])
def test_a_sender_may_end_before_its_receiver_starts(cluster, text):
    sender, receiver = spliced(cluster, via="c")
    tell(cluster, sender, f"exec printf '{text}'")
    assert cluster.wait(sender) == 0
    tell(cluster, receiver, "exec cat")
    assert (cluster.read(f"proc/{receiver}/stdout"), cluster.wait(receiver)) == (text, 0)


def test_jobs_in_the_queue_can_be_spliced(cluster):
    sender = cluster.start(directory="queue")
    receiver = cluster.start(f"splice {sender} 2 0", "exec cat", directory="queue")
    tell(cluster, sender, "sh echo complaint >&2")
    assert cluster.read(f"proc/{receiver}/stdout") == "complaint\n"


@pytest.mark.parametrize("line", ["head -n 1 <&9", "head -n 1 <&9; exec 9<&-; sleep 1d"])
def test_a_receiver_that_stops_reading_gives_sigpipe(cluster, line):
    sender, receiver = spliced(cluster, "1 9")
    tell(cluster, receiver, f"sh {line}")
    tell(cluster, sender, "exec yes")
    assert cluster.wait(sender) == 141
    assert eventually(lambda: cluster.read(f"proc/{receiver}/log/stdout")) == "y\n"


def test_a_slow_receiver_holds_the_sender_back(cluster):
    sender, receiver = spliced(cluster)
    tell(cluster, receiver, "exec sleep 1d")
    program = """if True:
        import os, select
        os.set_blocking(1, False)
        total = 0
        while total < 50e6 and select.select([], [1], [], 0.5)[1]:
            total += os.write(1, bytes(65536))
        os.write(2, b"%d" % total)"""
    with cluster.connect() as api:
        api.job(sender).exec("python3", "-c", program)
        assert 65536 <= int(api.job(sender).stderr()) < 5e6


def test_end_of_file_comes_when_the_descriptor_closes(cluster):
    sender, receiver = spliced(cluster, "1000 0")
    tell(cluster, receiver, "exec cat")
    tell(cluster, sender, "exec bash -c 'echo one >&1000; exec 1000>&-; sleep 1d'")
    assert cluster.read(f"proc/{receiver}/stdout") == "one\n"
    assert cluster.info(f"proc/{sender}")["state"] == "running"


def test_the_members_of_one_job_form_a_ring(cluster):
    job = cluster.start(on="num=3")
    for rank in range(3):
        tell(cluster, f"{job}/{(rank + 1) % 3}", f"splice {job}/{rank} 4 3")
    relay = "read path <&3; echo $path$UEM_RANK"
    tell(cluster, job, f"sh if [ $UEM_RANK = 0 ]; then echo x >&4; {relay}; else {relay} >&4; fi")
    assert (cluster.read(f"proc/{job}/stdout"), cluster.wait(job)) == ("x120\n", 0)


def test_groups_are_joined_rank_to_rank(cluster):
    sender = cluster.start(on="num=2")
    receiver = cluster.start(f"splice {sender} 1 0", "sh echo $UEM_RANK$(cat)", on="num=2")
    tell(cluster, sender, "sh echo $UEM_RANK")
    assert sorted(cluster.read(f"proc/{receiver}/stdout").split()) == ["00", "11"]


@pytest.mark.parametrize("verb", ["kill", "release"])
def test_a_sender_that_never_starts_is_no_clean_end_for_any_later_stage(cluster, verb):
    sender, receiver = spliced(cluster)
    last = cluster.start(f"splice {receiver} 1 0", "sh cat; echo clean end")
    tell(cluster, receiver, "sh cat; echo clean end")
    tell(cluster, sender, verb)
    assert cluster.wait(receiver) != 0 and cluster.wait(last) != 0
    assert cluster.read(f"proc/{last}/stdout") == ""
    assert "a splice into that job broke" in cluster.info(f"proc/{last}")["reason"]
    info = cluster.info(f"proc/{receiver}")
    assert info["state"] == "failed" and f"descriptor 1 of {sender}/0 broke" in info["reason"]


def test_a_receiver_that_never_starts_gives_sigpipe(cluster):
    sender, receiver = spliced(cluster)
    tell(cluster, sender, "exec yes")
    tell(cluster, receiver, "kill")
    assert cluster.wait(sender) == 141


def test_a_staged_sender_has_its_splice_though_the_receiver_went_first(cluster):
    sender, receiver = spliced(cluster, "5 0")
    tell(cluster, receiver, "kill")
    (cluster.scratch / "staged").write_text("exec yes >&5")
    with cluster.connect() as api:
        api.job(sender).ctl("stage", cluster.scratch / "staged")
        api.job(sender).exec("sh", cluster.scratch / "staged")
        assert api.job(sender).wait() == 141


def test_no_descriptor_is_left_in_a_daemon(cluster):
    def pipes():
        daemons = cluster.daemons()
        links = (
            path for it in "ab" for path in (cluster.dir / f"/proc/{daemons[it].pid}/fd").iterdir()
        )
        return sum(str(path.readlink()).startswith("pipe:") for path in links)

    before = eventually(pipes)
    sender, receiver = spliced(cluster)
    tell(cluster, sender, "exec sleep 1d")
    tell(cluster, receiver, "exec cat")
    assert eventually(pipes) > 0
    tell(cluster, sender, "release")
    assert cluster.wait(receiver) == 0
    eventually(pipes, lambda count: count <= before)


@pytest.mark.parametrize(
    ("first", "second", "number", "words"),
    [
        ("", "splice nonsense 1 0", errno.EINVAL, "is not a job"),
        ("", "splice root.999999 1 0", errno.ENOENT, "no job"),
        ("", "splice {a}/1 1 0", errno.ENOENT, "no member 1"),
        ("", "splice {a} 0 1", errno.EINVAL, "FROM_FD is written"),
        ("", "splice {a} out 0", errno.EINVAL, "not a descriptor"),
        ("", "splice {a} 1 1024", errno.EINVAL, "0 to 1023"),
        ("", "splice {b} 3 3", errno.EINVAL, "feed itself"),
        ("", "splice {a} 1 0\nsplice {a} 2 0", errno.EBUSY, "spliced already"),
        ("", "splice {a} 1 0\nsplice {a} 1 3", errno.EBUSY, "spliced already"),
        ("", "splice {a} 1 0\nretry 1", errno.EINVAL, "cannot be replayed"),
        ("", "splice {a} 1 0\nstdin /etc/passwd", errno.EINVAL, "both a file and a splice"),
        ("", "splice {a} 1 0\nprocs 2", errno.EINVAL, "must come before"),
        ("", "procs 2\nsplice {a} 1 0", errno.EINVAL, "rank to rank"),
        ("", "exec sleep 1d\nsplice {a} 1 3", errno.EBUSY, "from descriptor 1 or 2 to 0"),
        ("", "exec sleep 1d\neof\nsplice {a} 1 0", errno.EPIPE, "has ended"),
        ("exec sleep 1d", "splice {a} 1 0\nsplice {a} 2 0", errno.EBUSY, "spliced already"),
        ("exec sleep 1d", "splice {a} 1 0\nstdin /etc/passwd", errno.EINVAL, "both a file"),
        ("transient\nexec sleep 1d", "splice {a} 1 0", errno.EINVAL, "not stored"),
        ("stdout /dev/null\nexec true", "splice {a} 1 0", errno.EINVAL, "not stored"),
        ("exec sleep 1d", "splice {a} 3 0", errno.EBUSY, "before either job starts"),
        ("stdout /dev/null", "splice {a} 1 0", errno.EINVAL, "both a file and a splice"),
        ("retry 2", "splice {a} 1 0", errno.EINVAL, "cannot be replayed"),
    ],
)
def test_refusals(cluster, first, second, number, words):
    a, b = cluster.start(first), cluster.start(on="cpus=2")
    with pytest.raises(OSError, match=words) as caught:
        tell(cluster, b, second.format(a=a, b=b))
    assert caught.value.errno == number


def test_a_spliced_input_takes_no_writer_and_no_tasks(cluster):
    _, receiver = spliced(cluster)
    with pytest.raises(BrokenPipeError):
        cluster.write(f"proc/{receiver}/stdin", "text")
    with pytest.raises(OSError, match="not tasks"):
        cluster.write(f"proc/{receiver}/tasks", "true\n")
