"""A job that may outlive its submitter has the highest registry in reach as its home."""

import asyncio
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.cluster import Cluster
from harness.users import acting_as
from harness.waiting import eventually
from tests.daemon.test_joining import daemons as daemons
from tests.recovery.faults import bring_back, take_away
from uemfs.jobs.clones.submitting import Submitter
from uemfs.model.events import Submitted
from uemfs.model.names import home_of
from uemfs.peer import uptime
from uemfs.peer.concurrency import PATIENCE_S
from uemfs.peer.requests import Caller

EXAMPLES = Path(__file__).parents[2] / "examples"

HOLDER = """
import time, uemfs
job = uemfs.connect().allocate("name=a")
job.exec("sleep", "600")
print(job.id, flush=True)
time.sleep(600)
"""


def test_jobs_of_every_kind_outlive_the_server_that_they_were_submitted_at(site):
    gate = site.scratch / "lasting.open"
    script = f"until [ -e {gate} ]; do sleep 0.05; done; echo through"
    with site.connect("b") as api:
        submitted = api.submit(["sh", "-c", script], on="name=a").id
        allocated = api.allocate("name=a")
        allocated.exec("sh", "-c", script)
        allocated.detach()
        listed = api.job(site.start(on="name=a", via="b"))
        listed.run_tasks(f"{script}\n".encode())
    site.write("queue/name=a/clone", f"tag name=written\nsh {script}\n", via="b")
    (written,) = (name for name in site.ls("proc/query/name=written") if "." in name)
    later = site.start(f"sh {script}", on=f"after={submitted}/name=a", directory="queue", via="b")
    outer = site.start(on="name=a/cpus=2", via="b")
    inner = site.start(f"sh {script}", on=f"in={outer}", via="b")

    take_away(site, "b")
    site.write("ctl", "forget b\n")
    gate.touch()
    for job in submitted, allocated.id, listed.id, written, later, inner:
        assert (home_of(job), site.wait(job)) == ("root", 0)
        assert site.read(f"proc/{job}/stdout") == "through\n"


def test_a_job_that_cannot_outlive_its_client_stays_at_its_server(site):
    assert home_of(site.uem("run", "printenv", "UEM_JOB", via="b").stdout.strip()) == "b"


def test_a_clone_that_nobody_read_goes_with_its_handle(site):
    before = site.ls("proc")
    site.write("wait/clone", "", via="b")
    assert site.ls("proc") == before


@pytest.mark.parametrize("victim", ["b", "root"])
def test_a_hold_through_another_server_outlasts_restarts_but_not_its_client(site, victim):
    stays, goes = (site.spawn(sys.executable, "-c", HOLDER, via="b") for _ in range(2))
    kept, dropped = (it.stdout.readline().strip() for it in (stays, goes))
    assert home_of(kept) == "root"
    site.kill(victim)
    if victim == "b":
        goes.kill()
    bring_back(site, victim)
    goes.kill()
    eventually(lambda: dropped not in site.ls("proc"))
    assert site.info(f"proc/{kept}")["state"] == "running"
    stays.kill()
    eventually(lambda: kept not in site.ls("proc"))


def test_a_clone_waits_for_a_restarting_registry_and_then_does_without(site):
    began = time.monotonic()
    site.kill("root")
    site.await_info("", via="a", parent="")
    submit = site.spawn("uem", "cat", "wait/clone", via="a")
    site.await_blocked("clone", via="a")
    site.restart("root")
    home = home_of(submit.stdout.read().strip())
    assert home == "root" or time.monotonic() - began > PATIENCE_S
    site.kill("root")
    job = site.start("exec true", via="a")
    assert (home_of(job), site.wait(job, via="a")) == ("a", 0)


def test_a_chain_of_jobs_survives_the_nodes_that_were_provided_for_it(tmp_path):
    node = f"{EXAMPLES}/logical_node.sh"
    (tmp_path / "providers.toml").write_text(
        f'[providers.cloud]\nkind = "command"\nstart = "{node} start"\nstop = "{node} stop"\n'
        'backoff = "0.1s"\n'
    )
    link = tmp_path / "link.sh"
    link.write_text(
        f"echo $UEM_NODE $UEM_JOB >> {tmp_path}/links\n"
        f"[ $1 = 0 ] && exit\n"
        f"uem submit --on cpus=all -- sh {link} $(($1 - 1))\n"
        "echo halt | uem write ctl; exec sleep 600\n"
    )
    with Cluster(mount=False, options=[f"--providers={tmp_path}/providers.toml"]) as site:
        site.uem("submit", "--on", "cpus=all", "--", "sh", link, "2")
        text = eventually(lambda: (tmp_path / "links").read_text(), lambda it: it.count("\n") == 3)
        nodes, jobs = zip(*map(str.split, text.splitlines()), strict=True)
        assert len(set(nodes)) == 3
        assert [site.wait(job) for job in jobs] == [255, 255, 0]


@pytest.mark.parametrize(("is_provided", "home"), [(False, "node"), (True, "head")])
def test_a_provided_node_is_no_home_however_long_it_is_cut_off(monkeypatch, is_provided, home):
    """With stand-ins for the links and the clock."""

    async def call(server, request, caller):
        return f"{server}.1"

    async def submit():
        above = {"ancestors": [("head", ())], "on_lineage": []}
        lineage = SimpleNamespace(is_node=True, is_cut_off=True, **above)
        submitter = Submitter(SimpleNamespace(name="node", call=call), lineage, is_provided)
        later = uptime.now() + 86400
        monkeypatch.setattr(uptime, "now", lambda: later)
        submission = Submitted("alice", (), "queue")
        cloning = asyncio.create_task(submitter.clone(submission, Caller("alice"), here=False))
        await asyncio.sleep(0)
        lineage.is_cut_off = False
        lineage.on_lineage[0]()
        return await cloning

    assert asyncio.run(submit()) == (f"{home}.1", None)


def test_a_job_goes_only_as_far_as_certificates_speak_for_its_user(daemons):
    daemons.start("registry", "head", users=["*"])
    daemons.start("node", "own", users=["daemon"], parent=daemons.address("head"))
    daemons.await_nodes("head", "own")
    with acting_as("daemon"):
        api = daemons.connect("own")
    with api, api.allocate() as job:
        assert (home_of(job.id), job.info()["user"]) == ("head", "daemon")
    assert home_of(daemons.read("own", "proc/clone")) == "own"  # root's
