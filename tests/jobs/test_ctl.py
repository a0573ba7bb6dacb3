"""Commands as people write them, well or badly."""

import errno

import pytest


@pytest.mark.parametrize(
    "text",
    [
        b"env A=1\nsh echo $A\n",
        b"\xef\xbb\xbf# a title\r\n\r\n  ENV\tA=1\r\nSh echo $A\r\n",
        b'["env", "A=1"]\n["sh", "echo $A"]\n',
        b"env A=1\nsh echo $A",
    ],
)
def test_a_file_of_commands_as_editors_save_it(cluster, text):
    job = cluster.start()
    cluster.write(f"proc/{job}/ctl", text)
    assert cluster.read(f"proc/{job}/stdout") == "1\n"


def test_a_line_may_come_in_pieces(cluster):
    job = cluster.start()
    cluster.write(f"proc/{job}/ctl", [b"exec ec", b"ho " + b"x" * 5000, b"\n"])
    assert cluster.read(f"proc/{job}/stdout") == "x" * 5000 + "\n"


@pytest.mark.parametrize(
    ("pieces", "number", "cause"),
    [
        ([b"exce true\n"], errno.EINVAL, "did you mean 'exec'"),
        ([b"exec echo 'a\n"], errno.EINVAL, "unbalanced quote ' at column 11"),
        ([b"exec\n"], errno.EINVAL, "usage: exec PROGRAM"),
        ([b"exec ''\n"], errno.EINVAL, "name is empty"),
        ([b"drain\n"], errno.EINVAL, "for the ctl of a node"),
        ([b"env A\n"], errno.EINVAL, "is not NAME=VALUE"),
        ([b"retry many\n"], errno.EINVAL, "not a whole number"),
        ([b"signal NOPE\n"], errno.EINVAL, "no signal 'NOPE'"),
        ([b"signal TERM\n"], errno.ESRCH, "has not started"),
        ([b"tag state=done\n"], errno.EINVAL, "belongs to the system"),
        (["exec true\n".encode("utf-16")], errno.EINVAL, "UTF-16"),
        ([b"exec ", b"true"], errno.EINVAL, "cut short"),
        ([b"exec echo " + b"x" * 1024], errno.EINVAL, "cut short"),
        ([b"exec echo " + b"x" * (3 << 20) + b"\n"], errno.E2BIG, "2 MiB"),
        ([b"tag " + b" ".join(b"t%d" % n for n in range(257)) + b"\n"], errno.E2BIG, "256 tags"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_command_is_explained_and_changes_nothing(cluster, pieces, number, cause):
    job = cluster.start()
    with pytest.raises(OSError, match=cause) as refusal:
        cluster.write(f"proc/{job}/ctl", pieces)
    assert refusal.value.errno == number
    assert refusal.value.strerror[:20] in cluster.read("errors").splitlines()[-1]
    cluster.write(f"proc/{job}/ctl", "exec true\n")
    assert cluster.wait(job) == 0


def test_the_rest_of_a_refused_write_is_never_taken_for_a_command(cluster):
    job = cluster.start()
    with (cluster.root / f"proc/{job}/ctl").open("wb", buffering=0) as ctl:
        with pytest.raises(OSError, match="Invalid argument"):
            ctl.write(b"nonsense\nsh echo do not ")
        ctl.write(b"kill\nexec echo whole\n")
    assert cluster.read(f"proc/{job}/stdout") == "whole\n"


def test_a_job_takes_one_command(cluster):
    job = cluster.start("exec cat")
    for line in "exec true\n", "env A=1\n":
        with pytest.raises(OSError, match="already has its command") as refusal:
            cluster.write(f"proc/{job}/ctl", line)
        assert refusal.value.errno == errno.EBUSY


def test_tags_stay_text_and_can_change_after_the_end(cluster):
    job = cluster.start(r'["tag", "note=a\nstate=done\u001b[2J", "Flag"]', "sh exit 1")
    cluster.wait(job)
    text = cluster.read(f"proc/{job}/info")
    assert "\nnote=a\\nstate=done\\x1b[2J\nflag=\n" in text and "\nstate=failed\n" in text
    cluster.write(f"proc/{job}/ctl", "untag flag\ntag seen=yes\n")
    assert job in cluster.ls("proc/query/seen=yes")
    assert "flag" not in cluster.info(f"proc/{job}")


def test_errors_keeps_the_last_hundred_and_leaves_out_stray_lookups(cluster):
    with cluster.connect("d") as api:
        for path in *(f"cloud/cpus={5 + n}" for n in range(101)), "cloud/.git", "cloud/HEAD":
            with pytest.raises(FileNotFoundError):
                api.ls(path)
    lines = cluster.read("errors", via="d").splitlines()
    assert len(lines) == 100
    assert "cpus=6 is short" in lines[0] and "cpus=105 is short" in lines[-1]


def test_blocked_says_who_waits_for_what(cluster):
    job = cluster.start("exec cat")
    cluster.spawn_sh(f"cat proc/{job}/wait")
    cluster.await_blocked(f"read /proc/{job}/wait waits for the job to end")
    assert "peer/link" not in cluster.read("blocked")
    assert 'uem_jobs{state="running"} 1\n' in cluster.read("metrics")
