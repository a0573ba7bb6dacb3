"""Certificates that run out under running jobs. The daemons are real; the date is a stand-in."""

import os
import socket
import subprocess
import sys

import pytest

from harness.stand_ins import Calendar
from harness.waiting import eventually
from tests.daemon.test_joining import daemons as daemons
from uemfs.daemon.local.processes import UEM
from uemfs.peer.authority import Authority, holder

HOLDER = """
import sys, time, uemfs
job = uemfs.connect().allocate()
job.exec("sleep", "600")
print(job.id, flush=True)
sys.stdin.read()
while True:
    try:
        job.kill()
        break
    except PermissionError:
        time.sleep(0.05)
print(job.wait())
"""


@pytest.fixture
def calendar(monkeypatch, tmp_path):
    return Calendar(monkeypatch, tmp_path / "calendar")


def uem(*arguments, **variables):
    command = [*UEM, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def issue(daemons, role, name, days):
    identity = holder(role, name, None if role == "user" else ("*", "root"))
    return Authority(daemons.path / "certs").issue(identity, days=days, replace=True)


def start_site(daemons):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    started = {
        "head": daemons.start("registry", "head", listen=address, lost_after="1s"),
        "n1": daemons.start("node", "n1", parent=address, cpus=4),
    }
    daemons.await_nodes("head", "n1")
    return address, started


@pytest.mark.parametrize(("role", "name"), [("node", "n1"), ("registry", "head")])
def test_an_expiry_is_foretold_and_named_and_costs_no_job(calendar, daemons, role, name):
    issue(daemons, role, name, days=2)
    _, started = start_site(daemons)
    config, addr = daemons.path / name / "config.toml", daemons.path / "head/socket"
    check = uem(role, "--config", config, "--check")
    assert check.returncode == 0 and "will expire on" in check.stderr
    assert "will expire on" in daemons.log(name)
    listing = uem("nodes", "--addr", addr)
    assert ("certificate_expires=" in listing.stdout) == (role == "node")
    assert f"uem cert {role}" in listing.stderr

    with daemons.connect("head") as api:
        job = api.job(api.read("wait/clone").decode().strip())
        job.exec("cat")
        calendar.go_to_day(3)
        other = "head" if name == "n1" else "n1"
        eventually(lambda: f"the {role} {name} expired on" in daemons.log(other))
        eventually(lambda: "has expired, on" in daemons.log(name))
        eventually(lambda: api.nodes("state=down"))
        if role == "node":  # it cannot even start now
            started[name].terminate()
            started[name].wait()
            assert "has expired" in uem(role, "--config", config).stderr
        with pytest.raises(TimeoutError):
            job.wait(timeout_s=2)

        assert uem("cert", role, name, "--renew", "--dir", daemons.path / "certs").returncode == 0
        if role == "node":
            daemons._running.append(subprocess.Popen([*UEM, role, "--config", config]))
        daemons.await_nodes("head", "n1")
        job.feed(b"through")
        assert (job.wait(), job.stdout()) == (0, b"through")
    assert uem("nodes", "--addr", addr).stderr == ""


def test_a_held_job_waits_for_its_client_to_be_renewed(calendar, daemons):
    address, _ = start_site(daemons)
    variables = {"UEM_ADDR": address, "UEM_CERT": str(issue(daemons, "user", "root", days=2))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", HOLDER]
    with (
        subprocess.Popen(command, env=os.environ | variables, **pipes) as client,
        daemons.connect("head") as api,
    ):
        job = api.job(client.stdout.readline().strip())
        calendar.go_to_day(3)
        eventually(lambda: "the user root expired on" in daemons.log("head"))
        assert "user-root.pem has expired" in uem("ps", **variables).stderr
        assert job.info()["state"] == "running"
        issue(daemons, "user", "root", days=30)
        client.stdin.close()  # it kills the job through its handle, once it has that again
        assert client.stdout.readline() == "143\n"
        eventually(lambda: job.id not in api.ls("proc"))
