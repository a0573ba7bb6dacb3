"""`drained` means that the host can be switched off with no job harmed."""

import os

import pytest

from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back


@pytest.fixture
def drain(site):
    def drain():
        site.write("nodes/b/ctl", "drain\n")
        return standing(site)

    yield drain
    eventually(lambda: site.write("ctl", "resume\n", via="b") or True)


def standing(site, via="root"):
    info = site.info("nodes/b", via)
    return info["state"], info.get("waits_for", "")


def await_drained(site):
    eventually(lambda: standing(site), lambda it: it == ("drained", ""))


def test_it_waits_for_the_jobs_whose_home_it_is(site, drain):
    job = Marked(site, on="name=a", home="b").exec().running()
    other = Marked(site, on="name=a", via="b").exec().running()
    assert drain() == ("draining", f"home: {job.id}")
    job.open_gate().assert_ran_once()
    assert standing(site) == ("drained", "")
    site.kill("b")
    other.open_gate().assert_ran_once()
    bring_back(site, "b")


def test_it_waits_for_jobs_that_are_held_or_lent_files_through_it(site, drain):
    with site.connect("b") as api:
        job = api.allocate("name=a")
        assert drain() == ("draining", f"held: {job.id}")
        job.ctl("stage", __file__)
        job.detach()
        eventually(lambda: standing(site)[1].startswith("lending: "))
    await_drained(site)


def test_it_waits_for_a_group_that_has_output_on_it_even_after_a_restart(site, drain):
    job = site.start("sh echo $UEM_NODE; [ $UEM_NODE = b ] || cat", on="num=2")
    site.await_info("nodes/b", cpus_free=8)
    drain()
    eventually(lambda: standing(site), lambda it: it == ("draining", f"output: {job}"))
    bring_back(site, "b")
    assert standing(site) == ("draining", f"output: {job}")
    site.write(f"proc/{job}/ctl", "eof\n")
    assert site.wait(job) == 0
    assert standing(site) == ("drained", "")


def test_it_waits_for_those_who_are_yet_to_read_an_ended_job(site, drain):
    with site.connect() as api:
        with api.allocate("name=b") as held:
            held.exec("echo", "unread")
            held.wait()
            assert drain() == ("draining", f"output: {held.id}")
        await_drained(site)
        site.write("nodes/b/ctl", "resume\n")
        job = site.start("exec seq 1000", on="name=b")
        site.wait(job)
        with api._session.open(f"proc/{job}/stdout", os.O_RDONLY) as file:
            file.read(0, 100)
            assert drain() == ("draining", f"readers: {job}")
            file.read(100, 10_000)
        assert standing(site) == ("drained", "")


def test_it_waits_for_a_splice_to_take_what_was_sent(site, drain):
    sender, receiver = site.start(on="name=b"), site.start(on="name=a")
    site.write(f"proc/{receiver}/ctl", f"splice {sender} 1 0\n")
    site.write(f"proc/{sender}/ctl", "exec echo sent\n")
    assert site.wait(sender) == 0
    assert drain() == ("draining", f"splice: {sender}")
    site.write(f"proc/{receiver}/ctl", "exec cat\n")
    assert site.read(f"proc/{receiver}/stdout") == "sent\n"
    await_drained(site)


def test_it_waits_until_the_home_has_heard_of_an_end(site, drain):
    job = Marked(site, on="name=b").exec().running()
    assert drain() == ("draining", f"running: {job.id}")
    site.kill("root")
    job.open_gate()
    site.await_info("", via="b", state="draining", waits_for=f"unreported: {job.id}")
    bring_back(site, "root")
    job.assert_ran_once()
    await_drained(site)
