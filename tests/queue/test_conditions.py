"""`afterany=`, `afternotok=` and `begin=`, and paths that were stored before they were terms."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from harness.cluster import Cluster
from harness.gates import Gated
from uemfs.model import begin
from uemfs.model.events import Event
from uemfs.model.query import as_tests, parse
from uemfs.store.database import pack, unpack

NOON = datetime(2030, 1, 31, 12, tzinfo=UTC).timestamp()


def test_each_dependency_follows_the_endings_that_it_names(cluster):
    good, bad = Gated(cluster).running(), Gated(cluster).running()
    terms = [f"{key}={it.id}" for key in ("afterany", "afternotok") for it in (good, bad)]
    early = [cluster.start("exec true", on=it, directory="queue") for it in terms]
    cluster.await_info(f"proc/{early[0]}", reason=f"waiting for {good.id} to end")
    cluster.await_info(f"proc/{early[3]}", reason=f"waiting for {bad.id} to fail")
    good.end()
    cluster.write(f"proc/{bad.id}/ctl", "kill\n")
    assert [cluster.wait(it) for it in early] == [0, 0, 143, 0]
    assert f"a failure of {good.id}, which succeeded" in cluster.info(f"proc/{early[2]}")["reason"]
    for job in good, bad:
        cluster.write(f"proc/{job.id}/ctl", "release\n")
    terms.append("afterany=root.999999")
    late = [cluster.start("exec true", on=it, directory="queue") for it in terms]
    assert [cluster.wait(it) for it in late] == [0, 0, 143, 0, 143]


def test_a_job_waits_until_its_time_has_come(cluster):
    later = cluster.start("exec true", on="begin=+1h", directory="queue")
    soon = cluster.start("exec true", on="begin=+0.3s", directory="queue")
    assert cluster.wait(soon) == 0
    info = cluster.info(f"proc/{soon}")
    assert float(info["started"]) >= float(info["begin"]) > float(info["submitted"])
    info = cluster.info(f"proc/{later}")
    assert info["reason"].startswith("waiting until 2")
    assert float(info["begin"]) == pytest.approx(float(info["submitted"]) + 3600, abs=0.01)
    with pytest.raises(FileNotFoundError, match="has not come"):
        cluster.start(on="begin=+1h", directory="cloud")


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        *(("+1h", 1), ("now+90min", 1.5), ("NOW", 0), (f"{NOON + 7200:.0f}", 2)),
        *(("13:00Z", 1), ("9:00+00:00", 21), ("14:00+01:00", 1), ("2030-02-01t12:00z", 24)),
    ],
)
def test_times(text, hours):
    assert begin.moment(text, NOON) == NOON + hours * 3600


@pytest.mark.parametrize("text", ["1h", "+5", "soon", "25:00", "2030-02-30", "1800", "+99999999d"])
def test_a_bad_time_is_refused(text):
    with pytest.raises(OSError, match="bad term 'begin="):
        parse((f"begin={text}",))


def test_a_pinned_delay_counts_from_now():
    at = begin.moment(begin.pinned("begin=+1h").removeprefix("begin="), 0)
    assert at == pytest.approx(time.time() + 3600, abs=600)


@pytest.mark.parametrize("value", ["early", "a,B", "c++", "5", "4G", "1..9"])
def test_a_former_test_of_a_tag_selects_the_same_nodes(value):
    (now,), (then,) = (
        parse(as_tests((f"begin={value}",), {"begin"})).filters,
        parse((f"other={value}",)).filters,
    )
    for tag in "early", "Early,late", "earlyish", "b", "c++", "cc", "5", "5.0", "50", "4096M":
        assert now.holds({"begin": tag}) == then.holds({"other": tag}), tag


def test_a_job_that_was_stored_with_a_test_of_such_a_tag_keeps_it():
    with Cluster("name=a cpus=1", "name=b cpus=1 afterany=x", mount=False) as site:
        job = site.start("exec printenv UEM_NODE", on="nowhere", directory="queue")
        site.write("nodes/b/ctl", "tag begin=early\n")
        site.kill("root")
        (path,) = site.directory.log("root").parent.glob("**/state.db")
        with closing(sqlite3.connect(path)) as store, store:
            (stored,) = store.execute("SELECT event FROM events WHERE seq = 0").fetchone()
            older = replace(unpack(stored, Event, ""), terms=("begin=early", "afterany=x"))
            store.execute("UPDATE events SET event = ? WHERE seq = 0", (pack(older),))
            store.execute("DELETE FROM settings WHERE key = 'terms'")
        site.restart("b")
        site.restart("root")
        assert site.wait(job) == 0
        assert site.read(f"proc/{job}/stdout") == "b\n"
