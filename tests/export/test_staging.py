"""`stage`, on nodes that have networks of their own and cannot see the caller's files."""

import hashlib
import os
import shutil
import signal

from harness.cluster import finish
from harness.unshared_cluster import bytes_sent
from harness.waiting import eventually

SIZE = 8_000_000
CHATTER = 100_000  # for the command and the TLS handshake


def sent_by_run(site, here, *arguments):
    """What the job printed, and what the caller and each node sent for it."""
    hosts = site.hosts | {"caller": site.caller}
    before = {name: bytes_sent(host) for name, host in hosts.items()}
    printed = site.run(here, *arguments).stdout
    return printed, {name: bytes_sent(host) - before[name] for name, host in hosts.items()}


def test_the_caller_sends_each_block_once_and_then_only_what_is_new(site, here):
    data = os.urandom(SIZE)
    (here / "data").write_bytes(data)
    run = "--on", "num=4", "--procs", "2", "--with", "data", "md5sum", "data"
    printed, sent = sent_by_run(site, here, *run)
    assert printed == f"{hashlib.md5(data).hexdigest()}  data\n" * 8
    assert SIZE < sent.pop("caller") < 1.1 * SIZE
    assert sorted(round(it / SIZE) for it in sent.values()) == [0, 0, 1, 1, 2]  # the root has one
    leaf = min(sent, key=sent.get)

    again, sent = sent_by_run(site, here, *run)
    assert again == printed and max(sent.values()) < CHATTER

    for block in site.dir.glob(f"{leaf}/state/borrowed/blocks-1/of-root/*"):
        block.write_bytes(b"damaged")
    (here / "data").write_bytes(data + b"more")
    printed, sent = sent_by_run(site, here, *run)
    assert printed == f"{hashlib.md5(data + b'more').hexdigest()}  data\n" * 8
    assert sent["caller"] < SIZE / 8


def test_a_tree_arrives_as_it_is_and_the_job_has_its_own_copy(site, here):
    (here / "tree/empty").mkdir(parents=True)
    (here / "tree/\udcff name").write_text("text")
    (here / "tree/nothing").touch(0o400)
    (here / "tree/link").symlink_to("/etc/hostname")
    os.utime(here / "tree/nothing", (5, 5))
    shutil.copy("/bin/sh", here / "shell")
    listing = "find tree -printf '%p %y %m %T@ %l\\n' | sort; cat tree/*name"
    expected = site.sh(f"cd {here}; {listing}")
    for _ in range(2):
        script = f"{listing}; echo spoilt | tee tree/*name > beside"
        ran = site.run(here, "--with=tree", "--with=shell", "--stage", "./shell", "-c", script)
        assert ran.stdout == expected
    assert sorted(os.listdir(here)) == ["shell", "tree"]


def test_a_binary_waits_for_nodes_of_its_own_architecture(site, here):
    machine = 22 if os.uname().machine != "s390x" else 21
    (here / "foreign").write_bytes(b"\x7fELF\2\2".ljust(18, b"\0") + machine.to_bytes(2, "big"))
    assert "arch=" in site.run(here, "--now", "--stage", "./foreign", status=1).stderr
    assert "no such program" in site.run(here, "--stage", "no-such-thing", status=1).stderr


def test_the_api_stages_beside_an_export(site, here, monkeypatch):
    (here / "results").mkdir()
    (here / "program").write_text("#!/bin/sh\necho $UEM_RANK > results/$UEM_RANK\n")
    (here / "program").chmod(0o755)
    monkeypatch.chdir(here)
    with site.connect() as api:
        result = api.run(["./program"], on="num=2", export=["results"], stage=["program"])
    assert result == (0, b"", b"") and sorted(os.listdir(here / "results")) == ["0", "1"]


def test_a_copy_that_a_restart_interrupts_is_made_again(site, here):
    (here / "data").write_text("whole")
    script = """if True:
        import os, signal, sys, uemfs
        job = uemfs.connect().job(sys.argv[1])
        job.ctl("stage", "data")
        os.kill(os.getpid(), signal.SIGSTOP)
        job.wait()"""
    job = site.start(on="name=n2")
    caller = site.spawn("python", "-c", script, job, cwd=here)
    os.waitid(os.P_PID, caller.pid, os.WSTOPPED)
    site.write(f"proc/{job}/ctl", f"exec cat {here}/data\n")
    site.await_info(f"proc/{job}", state="running")
    site.restart("n2")
    caller.send_signal(signal.SIGCONT)
    assert site.wait(job) == 0, site.info(f"proc/{job}")["reason"]
    assert site.read(f"proc/{job}/stdout") == "whole"
    finish(caller)


def test_no_ctl_write_waits_for_the_copy_which_a_signal_a_limit_or_a_departure_ends(site, here):
    (here / "data").write_bytes(os.urandom(1000))
    script = """if True:
        import os, signal, sys, uemfs
        api = uemfs.connect()
        for job in sys.argv[1:]:
            api.job(job).ctl("stage", "data")
        os.kill(os.getpid(), signal.SIGSTOP)"""
    jobs = site.start(), site.start(), site.start(on="time=1s", directory="queue")
    caller = site.spawn("python", "-c", script, *jobs, cwd=here)
    os.waitid(os.P_PID, caller.pid, os.WSTOPPED)
    for job in jobs:
        site.write(f"proc/{job}/ctl", "exec true\n")
    site.write(f"proc/{jobs[0]}/ctl", "signal INT\n")
    assert site.wait(jobs[0]) == 128 + signal.SIGTERM
    assert site.wait(jobs[2]) == 124 and site.info(f"proc/{jobs[2]}")["state"] == "timeout"
    caller.kill()
    finish(caller, None)
    assert site.wait(jobs[1]) == 126
    assert "has disconnected" in eventually(lambda: site.info(f"proc/{jobs[1]}")["reason"])
