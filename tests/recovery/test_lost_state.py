"""A daemon is started with an empty state directory, or from an older copy of it."""

import errno
import re
import shutil
import time

import pytest

from harness.cluster import UEM, Cluster, finish
from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back, files_of, is_alive, number, take_away
from tests.recovery.test_stalls import stopped
from uemfs.jobs.storage.releases import Releases
from uemfs.jobs.storage.retention import Retention
from uemfs.store.database import Database

NODES = "name=a cpus=8", "name=b cpus=4"


def copy_state(site, name):
    copy = site.dir / f".copy-{name}"
    with stopped(site, name):
        shutil.copytree(site.dir / name / "state", copy, ignore=shutil.ignore_patterns("sockets"))
    return copy


def replace_state(site, name, copy=None):
    if name in site.daemons():
        site.kill(name)
    shutil.rmtree(site.dir / name / "state")
    if copy:
        shutil.copytree(copy, site.dir / name / "state")
    site.restart(name)


def start_list(site, name, count, **options):
    """Each task marks its start, and then waits at the gate of its half of the list."""
    job, stem = site.start(**options), site.scratch / name
    line = "echo {0} >> {1}; until [ -e {1}.{2} ]; do sleep 0.02; done; echo {0}\n"
    lines = (line.format(it, stem, 2 * it // count) for it in range(count))
    site.write(f"proc/{job}/tasks", "".join(lines))
    return job, stem


def marks(stem):
    return sorted(map(int, stem.read_text().split())) if stem.exists() else []


def test_a_head_with_no_state_kills_nothing_deletes_nothing_and_repeats_no_id():
    with Cluster(*NODES, mount=False) as site:
        ended = Marked(site, on="name=b").open_gate().exec()
        assert (ended.id, site.wait(ended.id)) == ("root.1", 7)
        running, unwanted = (Marked(site, on="name=b").exec().running() for _ in range(2))
        tasks = site.start(on="name=b")
        site.write(f"proc/{tasks}/tasks", "false\n")
        assert site.wait(tasks) == 1
        earlier = {ended.id, running.id, unwanted.id, tasks}

        for node in "ab":
            site.kill(node)
        replace_state(site, "root")
        before_any_node = site.start("exec true", directory="queue")
        site.restart("a")  # which has run none of them
        assert site.wait(before_any_node) == 0
        before_b = site.start("exec true")
        assert not earlier & {before_any_node, before_b}
        assert number(before_b) == 1_000_001

        bring_back(site, "b")
        assert eventually(lambda: site.wait(ended.id)) == 7
        assert site.read(f"{ended.path}/stdout") == ended.OUTPUT
        assert site.read(f"nodes/b/{ended.path}/stdout") == ended.OUTPUT
        assert eventually(lambda: site.wait(tasks)) == 255  # its engine's 0 is no success
        assert eventually(lambda: site.info(running.path))["state"] == "running"
        assert running.id in site.uem("ps").stdout
        for job in ended, running:
            assert f"b has the job {job.id} " in site.log("root")
            eventually(lambda job=job: re.search(f"no record of .*{job.id},", site.log("b")))

        site.uem("kill", unwanted.id)
        unwanted.await_death()
        assert is_alive(running.starts[0][1])
        running.open_gate().assert_ran_once()
        site.write(f"{ended.path}/ctl", "release\n")
        eventually(lambda: not files_of(site, "b", ended.id))
        with pytest.raises(FileNotFoundError):
            site.info(ended.path)


def test_retention_ends_what_a_home_has_never_heard_of_but_not_while_it_runs():
    with Cluster(*NODES, settings={"retention": "1s"}, mount=False) as site:
        running, ending = (Marked(site, on="name=a").exec().running() for _ in range(2))
        replace_state(site, "root")
        assert site.info(ending.path)["state"] == "running"
        ending.open_gate()
        eventually(lambda: not files_of(site, "a", ending.id))
        assert is_alive(running.starts[0][1])
        running.open_gate()


def test_a_jump_of_the_clock_shortens_no_retention(monkeypatch):
    elapsed, jump = 0, 0
    monkeypatch.setattr(time, "monotonic", lambda: 5 + elapsed)
    monkeypatch.setattr(time, "time", lambda: 1000 + elapsed + jump)
    retention = Retention(100)
    assert retention.cutoff() == 900
    elapsed, jump = 60, 5000
    assert retention.cutoff() == 960
    elapsed = 101
    assert retention.cutoff() == 6001
    jump = -500
    assert retention.cutoff() == 501


def test_a_list_that_its_home_lacks_frees_its_cpus_and_goes_on_when_the_state_is_back():
    with Cluster(*NODES, mount=False) as site:
        state, aside = site.dir / "root/state", site.dir / ".aside"
        for name in "busy", "ended":  # as the list is when the state comes back
            job, stem = start_list(site, name, 60, on="name=a")
            gates = [site.scratch / f"{name}.{half}" for half in range(2)]
            eventually(lambda stem=stem: marks(stem))
            site.kill("root")
            state.rename(aside)
            site.restart("root")
            eventually(lambda job=job: f"no record of {job}, which is left" in site.log("a"))
            if name == "ended":
                gates[0].touch()
                assert eventually(lambda job=job: site.wait(job)) == 255
                site.await_info("nodes/a", cpus_free=8)

            site.kill("root")
            shutil.rmtree(state)
            aside.rename(state)
            bring_back(site, "root")
            for gate in gates:
                gate.touch()
            assert site.wait(job) == 0
            assert marks(stem) == list(range(60))
            assert sorted(map(int, site.read(f"proc/{job}/stdout").split())) == list(range(60))


def test_a_head_that_is_rolled_back_hears_its_nodes_before_it_gives_an_id():
    with Cluster(*NODES, mount=False) as site:
        assert site.wait(site.start("exec true")) == 0
        site.daemons()["root"].terminate()
        eventually(lambda: "root" not in site.daemons())
        bring_back(site, "root")
        copy = copy_state(site, "root")
        used = site.start("exec true", on="name=b")
        assert site.wait(used) == 0
        site.kill("root")
        for path in copy.glob("state.db*"):  # in place, which like a snapshot leaves no sign
            shutil.copyfile(path, site.dir / "root/state" / path.name)
        with stopped(site, "b"):
            site.restart("root")
            clone = site.spawn(UEM, "cat", "queue/clone")
            eventually(lambda: clone.poll() is not None or "clone" in site.read("blocked"))
        assert number(finish(clone).stdout) > number(used)


def test_a_head_from_an_older_copy_repeats_nothing():
    with Cluster(*NODES, mount=False) as site:
        later = {"on": "name=a/open=1", "directory": "queue"}
        finished, released = (Marked(site, **later).open_gate().exec() for _ in range(2))
        running, uncommanded = Marked(site, **later).exec(), Marked(site, **later).open_gate()
        on_late_node = Marked(site, on="open=2", directory="queue").open_gate().exec()
        never_run = Marked(site, on="open=3", directory="queue").open_gate().exec()
        queued_list, queued_marks = start_list(site, "queued", 6, **later)
        begun_list, begun_marks = start_list(site, "begun", 60, on="num=2")
        eventually(lambda: len(marks(begun_marks)) == 2)
        copy = copy_state(site, "root")

        site.write("nodes/a/ctl", "tag open=1\n")
        site.write("nodes/b/ctl", "tag open=2\n")
        for gate in "queued.0", "queued.1", "begun.0":
            (site.scratch / gate).touch()
        newer = Marked(site, on="name=a").exec().running()
        ended = finished, released, uncommanded.exec(), on_late_node
        assert [site.wait(it.id) for it in ended] == [7] * 4
        assert site.wait(queued_list) == 0
        running.running()
        eventually(lambda: sum(it >= 30 for it in marks(begun_marks)) == 2)
        site.write(f"{released.path}/ctl", "release\n")
        eventually(lambda: not files_of(site, "a", released.id))

        take_away(site, "b")
        replace_state(site, "root", copy)
        finished.assert_ran_once()
        site.write("nodes/a/ctl", "tag open=1,2,3\n")
        assert number(site.start("exec true")) > number(newer.id)
        assert site.wait(released.id) == 255
        assert "has since been released" in site.info(released.path)["reason"]
        eventually(lambda: "may since have run on b" in site.info(on_late_node.path)["reason"])
        assert site.info(running.path)["state"] == "running"

        bring_back(site, "b")
        (site.scratch / "begun.1").touch()
        for job in uncommanded, on_late_node, never_run, running.open_gate(), newer.open_gate():
            job.assert_ran_once()
        assert len(released.starts) == 1
        for job, stem, count in (queued_list, queued_marks, 6), (begun_list, begun_marks, 60):
            assert site.wait(job) == 0
            assert marks(stem) == list(range(count))
            assert sorted(map(int, site.read(f"proc/{job}/stdout").split())) == list(range(count))


def test_a_node_from_an_older_copy_does_not_start_a_job_again(hasty_site):
    site = hasty_site
    job = Marked(site, on="name=a")
    copy = copy_state(site, "a")
    job.exec().running()
    with stopped(site, "root"):  # or a slow restart would count as an absence
        site.kill("a")
        job.open_gate().await_death()
        replace_state(site, "a", copy)
    bring_back(site)
    assert site.wait(job.id) == 255
    assert site.info(job.path)["reason"] == "the node a has lost its record of it"
    assert len(job.starts) == 1


def test_output_that_an_older_copy_of_a_node_has_only_part_of_is_an_error(site):
    job = Marked(site, on="name=a").exec()
    eventually(lambda: site.read(f"{job.path}/log/stdout") == "before\n")
    copy = copy_state(site, "a")
    job.open_gate().assert_ran_once()
    replace_state(site, "a", copy)
    bring_back(site)
    for name in "stdout", "log/stdout", "0/stdout":
        with pytest.raises(OSError, match="from byte 7 on is gone") as refusal:
            site.read(f"{job.path}/{name}")
        assert refusal.value.errno == errno.EIO


def test_a_database_that_is_put_back_into_its_directory_is_a_copy(tmp_path):
    database = Database(tmp_path, "root")
    files = {path: path.read_bytes() for path in tmp_path.glob("state.db*")}
    database.close()
    for path, data in files.items():
        path.write_bytes(data)
    database = Database(tmp_path, "root")
    assert database.is_copy
    database.close()


@pytest.mark.parametrize("copy", [shutil.copytree, shutil.move])
def test_a_copy_of_the_state_is_told_from_the_state_itself(tmp_path, copy):
    for _ in range(2):
        database = Database(tmp_path / "first", "root")
        assert not database.is_copy
        database.close()
    copy(tmp_path / "first", tmp_path / "second")
    for _ in range(2):
        database = Database(tmp_path / "second", "root")
        assert database.is_copy == (copy is shutil.copytree)
        database.close()


def test_releases_are_stored_as_ranges(tmp_path):
    database = Database(tmp_path, "root")
    releases = Releases(database, 0)
    for released in 2, 4, 3, 9, 5, 3, 1:
        database.write_all(releases.adding(released, is_done=released != 5))
    assert [it for it in range(1, 12) if releases.has(it)] == [1, 2, 3, 4, 5, 9]
    assert [it for it in range(1, 12) if releases.has_succeeded(it)] == [1, 2, 3, 4, 9]
    assert len(database.read("SELECT * FROM releases")) == 3
    database.close()
