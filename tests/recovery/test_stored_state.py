"""The state directories of every format so far, as make_stored_state.py left them."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from harness.cluster import Cluster
from harness.needs import need_root
from tests.recovery.make_stored_state import NODES, SETTINGS, STORED
from uemfs.store.database import FORMAT, Database


class _Inherited(Cluster):
    def __init__(self, number):
        super().__init__(*NODES, settings=SETTINGS, mount=False)
        self.format = number

    def up(self):
        self.directory.write_record(self.directory.read_record())
        for state in (STORED / f"format-{self.format}").iterdir():
            shutil.copytree(state, self.dir / state.name / "state")
        super().up()


@pytest.fixture(scope="module", params=range(1, FORMAT + 1))
def old(request):
    need_root()  # the jobs are root's
    with _Inherited(request.param) as cluster:
        yield cluster
        assert not [name for name in cluster.daemons() if "damaged" in cluster.log(name)]


def test_ended_jobs_keep_their_status_and_output(old):
    info = old.info("proc/root.1")
    assert (info["state"], info["name"], info["nodes"]) == ("done", "first", "a")
    assert [old.read(f"proc/root.1/{it}") for it in ("stdout", "stderr")] == ["out\n", "err\n"]
    assert (old.wait("root.2"), old.info("proc/root.2")["state"]) == (3, "failed")
    assert old.read("nodes/b/proc/root.2/wait") == "3\n"
    assert old.read("proc/root.3/stdout") == "1: one\n0: zero\n"
    assert old.read("proc/a.1/stdout") == "at home\n"
    events = [json.loads(line)["event"] for line in old.read("proc/root.1/events").splitlines()]
    assert (events[0], events[-1]) == ("submitted", "ended")
    history = [json.loads(line)["id"] for line in old.read("history").splitlines()]
    assert history[:4] == ["root.1", "root.2", "root.3", "root.4"]


def test_a_task_list_keeps_its_results(old):
    results = [line.split()[:2] for line in old.read("proc/root.4/results").splitlines()]
    assert results == [["0", "0"], ["1", "4"]]
    assert old.read("proc/root.4/failed") == "exit 4\n"
    assert old.read("proc/root.4/task/0/stdout") == "task\n"


def test_the_queued_job_runs_and_the_one_that_ran_is_lost(old):
    assert old.info("proc/root.5")["state"] == "queued"
    old.write("nodes/a/ctl", "tag gate=open\n")
    assert old.read("proc/root.5/stdout") == "queued\n"
    assert (old.wait("root.6"), old.read("proc/root.6/stdout")) == (255, "begun\n")
    # Since format 2, a daemon recognises a copy, and skips the ids that its original may have used.
    assert old.start("exec true") == ("root.7" if old.format == 1 else "root.1000001")


def test_settings_are_kept(old):
    a, b, policy = old.info("nodes/a"), old.info("nodes/b"), old.info("policy")
    assert (a["shelf"], b["reserved"]) == ("top", "daemon:7258118400-7258204800")
    assert (b["state"], b["reason"]) == ("drained", "new fans")
    assert (policy["place"], policy["discipline"]) == ("spread", "fcfs")
    assert old.info()["owner"] == "physics"
    assert "a" in old.ls("views/shelves/top")


def test_nothing_private_is_stored():
    content = b"".join(path.read_bytes() for path in STORED.rglob("*") if path.is_file())
    assert b"/mnt/cluster/" in content
    assert not re.findall(rb"PRIVATE KEY|/(?:home|root|tmp|sys|var)/(?!config|socket)", content)


@pytest.mark.parametrize("earlier", [None, "format-1/root"])
def test_an_opened_database_has_a_format_that_the_first_release_refuses(tmp_path, earlier):
    if earlier:
        shutil.copytree(STORED / earlier, tmp_path, dirs_exist_ok=True)
    Database(tmp_path, "root").close()
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone()[0] == FORMAT > 1


def test_a_later_format_is_refused_and_left_as_it_is(tmp_path):
    shutil.copytree(STORED / "format-1/root", tmp_path, dirs_exist_ok=True)
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = (tmp_path / "state.db").read_bytes()
    with pytest.raises(OSError, match="from a newer uemfs"):
        Database(tmp_path, "root")
    assert (tmp_path / "state.db").read_bytes() == before
