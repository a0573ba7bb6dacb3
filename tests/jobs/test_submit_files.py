"""`.submit` and `.run`, which make a job in one round trip."""

import errno
import os
import socket

import pytest

from harness.waiting import eventually
from uemfs.client.background import in_background
from uemfs.client.job import start_lines
from uemfs.client.session import Session
from uemfs.client.submitting import KeyedLines


def send(cluster, submission, server="root"):
    session = Session(cluster.socket(server))
    try:
        return session.repeat(submission.send)[1].decode().strip()
    finally:
        session.close()


def test_a_shell_submits_and_runs(cluster):
    script = """exec 3<>queue/cpus=1/.submit
        echo tag name=mine >&3; echo 'sh echo $COLOUR' >&3; id=$(cat <&3)
        cat proc/$id/stdout; grep ^name= proc/$id/info
        echo 'exec printenv COLOUR' >&3; id=$(cat <&3)
        cat proc/$id/stdout; grep ^name= proc/$id/info
        exec 3<>wait/.run; echo 'sh exit 3' >&3; cat <&3 | sed -n 2p | cut -c1"""
    said = cluster.sh(script, env={"COLOUR": "teal"})
    assert said == "teal\nname=mine\nteal\nname=printenv\n3\n"


@pytest.mark.parametrize(
    ("lines", "number", "words"),
    [
        (b"retry many\nexec true\n", errno.EINVAL, "retry"),
        (b"kill\nexec true\n", errno.EINVAL, "use `clone`"),
        (b"once a b\nexec true\n", errno.EINVAL, "usage: once"),
        (b"label\n" * 300 + b"exec true\n", errno.E2BIG, "256 commands"),
        (b"label\n", errno.EINVAL, "no job yet"),
    ],
    ids=["value", "verb", "once", "many", "no command"],
)
def test_a_refused_submission_leaves_nothing(cluster, lines, number, words):
    with pytest.raises(OSError, match=words) as refusal:
        send(cluster, KeyedLines("queue/.submit", b"", b"tag name=refused\n" + lines))
    assert refusal.value.errno == number
    with cluster.connect() as api:
        assert api.jobs("name=refused") == []


@pytest.mark.parametrize("server", ["root", "a"])
def test_a_repeated_submission_makes_one_job(cluster, tmp_path, server):
    lines = start_lines(["sh", "-c", f"echo ran >> {tmp_path}/runs"], [])
    submission = KeyedLines("queue/.submit", b"", lines)
    first = send(cluster, submission, server)
    assert first.startswith("root.")
    assert send(cluster, submission, server) == first
    with cluster.connect() as api:
        assert api.job(first).wait() == 0
        api.job(first).release()
    with pytest.raises(FileNotFoundError):
        send(cluster, submission, server)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_repeat_that_is_older_than_the_servers_records_makes_no_job(cluster):
    lines = b"once never-seen 99999999\nexec true\n"
    with cluster.connect() as api, pytest.raises(OSError, match="may have lost its record"):
        api.write("queue/.submit", lines)


def test_run_gives_small_and_large_output_and_why_it_cannot_start(cluster, monkeypatch):
    with cluster.connect() as api:
        for colour in "red", "blue":
            monkeypatch.setitem(os.environ, "COLOUR", colour)
            result = api.run(["sh", "-c", "echo $COLOUR; printf 'a b' >&2; exit 4"])
            assert result == (4, f"{colour}\n".encode(), b"a b")
        assert api.run(["head", "-c", "300000", "/dev/zero"]).stdout == bytes(300000)
        assert api.run(["sh", "-c", "sleep 0.2; echo late; exit 127"]) == (127, b"late\n", b"")
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            api.run(["no-such-program"])


def cut(api):
    api._session._link[0]._channel._socket.shutdown(socket.SHUT_RDWR)


def test_run_goes_on_if_its_connection_drops_while_it_waits(cluster, tmp_path):
    argv, seen = ["sh", "-c", f"echo ran >> {tmp_path}/runs; echo out"], []
    with cluster.connect() as api, cluster.connect() as other:

        def waiting():
            return [it["id"] for it in other.jobs("state=queued") if it["id"] not in seen]

        running = in_background(lambda: api.run(argv, on="gate=open"))
        seen += eventually(waiting)
        # The client stays away until the server has dealt with the loss.
        with api._session._changed:
            cut(api)
            eventually(lambda: seen[0] not in other.ls("proc"))
        eventually(waiting)
        other.write("nodes/a/ctl", "tag gate=open\n")
        try:
            assert running.result() == (0, b"out\n", b"")
        finally:
            other.write("nodes/a/ctl", "untag gate\n")
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_run_that_had_started_is_not_made_again(cluster, tmp_path):
    lines = start_lines(["sh", "-c", f"echo ran >> {tmp_path}/runs; exec sleep 600"], [])
    submission, session = KeyedLines("wait/.run", b"", lines), Session(cluster.socket())
    job = session.repeat(submission.send)[1].decode().strip()
    eventually((tmp_path / "runs").exists)
    session.close()
    eventually(lambda: job not in cluster.ls("proc"))
    with pytest.raises(FileNotFoundError):
        send(cluster, submission)


def test_run_gives_its_result_though_the_server_has_forgotten_its_key(cluster, monkeypatch):
    text = KeyedLines.text

    def forgotten_when_repeated(lines):
        return b"once forgotten 99999999\nexec true\n" if lines._first_sent else text(lines)

    monkeypatch.setattr(KeyedLines, "text", forgotten_when_repeated)
    with cluster.connect() as api:
        assert api.run(["sh", "-c", "sleep 0.2; echo late; exit 127"]) == (127, b"late\n", b"")
