"""Stored records are damaged or missing. The daemon starts, warns, and keeps the rest."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness.waiting import eventually
from tests.recovery.faults import Marked, bring_back, edit_store, files_of, number
from uemfs.store.database import pack

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
GARBAGE = b"\xc1 not MessagePack"


def test_damaged_events_cost_only_their_own_jobs(site):
    nameless, maimed, whole = (Marked(site, on="name=a").exec().running() for _ in range(3))
    site.kill("root")
    sql = "UPDATE events SET event = ? WHERE number = ? AND seq = ?"
    edit_store(site, "root", sql, GARBAGE, number(nameless.id), 0)
    sql = "UPDATE events SET event = ? WHERE number = ? AND instr(event, CAST('commanded' AS BLOB))"
    edit_store(site, "root", sql, GARBAGE, number(maimed.id))
    bring_back(site, "root")

    assert f"a record of {maimed.id} is damaged" in site.log("root")
    assert nameless.id not in site.ls("proc")
    assert site.await_info(maimed.path, state="lost")["reason"] == "its stored record is damaged"
    nameless.await_death()
    maimed.await_death()
    whole.open_gate().assert_ran_once()


def test_a_damaged_order_of_merged_output_is_an_error_and_not_other_bytes(site):
    job = site.start("sh echo $UEM_RANK", on="num=2")
    assert sorted(site.read(f"proc/{job}/stdout").split()) == ["0", "1"]
    site.kill("root")
    sql = "UPDATE pieces SET piece = ? WHERE number = ? AND stop = 2"
    edit_store(site, "root", sql, GARBAGE, number(job))
    bring_back(site, "root")
    with pytest.raises(OSError, match="read each member's") as caught:
        site.read(f"proc/{job}/stdout")
    assert caught.value.errno == errno.EIO
    assert site.read(f"proc/{job}/1/stdout") == "1\n"


def test_a_damaged_grant_ends_its_member_and_its_output_is_not_taken_for_empty(hasty_site):
    site = hasty_site
    stray = Marked(site, on="name=a").exec().running()
    ended = [site.start(label, "sh printf gone", on="name=a") for label in ("", "label")]
    assert list(map(site.wait, ended)) == [0, 0]
    site.write("nodes/a/ctl", "tag shelf=top\n")
    site.kill("a")
    for job in stray.id, *ended:
        edit_store(site, "a", "UPDATE grants SET deed = ? WHERE job = ?", GARBAGE, job)
    edit_store(site, "a", "UPDATE settings SET value = ? WHERE key = 'tags'", GARBAGE)
    bring_back(site, "a")

    assert f"the grant {stray.id}-" in site.log("a")
    assert "the setting 'tags' is damaged" in site.log("a")
    stray.await_death()
    eventually(lambda: not files_of(site, "a", stray.id))
    assert site.wait(stray.id) == 255
    for job in ended:
        with pytest.raises(OSError, match=f"a holds no output of {job} any more"):
            site.read(f"proc/{job}/stdout")
    Marked(site, on="name=a").open_gate().exec().assert_ran_once()


def test_a_job_whose_files_were_wiped_is_lost_and_not_repeated(site):
    job = Marked(site, on="name=a").exec().running()
    site.kill("a")
    job.open_gate().await_death()
    shutil.rmtree(site.dir / "a/state/members")
    bring_back(site, "a")
    assert site.wait(job.id) == 255
    assert len(job.starts) == 1


def test_a_home_that_has_lost_its_last_writes_learns_the_end_again(site):
    """A simulated power cut: the events from the start on are taken out of the database."""
    job = Marked(site, on="name=a").open_gate().exec()
    assert site.wait(job.id) == 7
    assert site.wait(site.start("exec true", on="name=a")) == 0  # so the first is settled
    site.kill("root")
    sql = """DELETE FROM events WHERE number = ?1 AND seq >
        (SELECT seq FROM events WHERE number = ?1 AND instr(event, CAST('commanded' AS BLOB)))"""
    edit_store(site, "root", sql, number(job.id))
    edit_store(site, "root", "UPDATE jobs SET ended = NULL WHERE number = ?", number(job.id))
    bring_back(site, "root")
    job.assert_ran_once()


@pytest.mark.parametrize(
    ("boot", "status"), [("another-boot", 255), (BOOT_ID, 0)], ids=["cut", "kill"]
)
def test_jobs_that_a_burst_may_have_started_are_lost_only_by_a_power_cut(site, boot, status):
    """A simulated power cut: the home's declaration of a burst is from another boot."""
    first, later = (site.start("exec true", on="open=1", directory="queue") for _ in "12")
    site.kill("root")
    declared = pack((boot, number(first), number(later)))
    edit_store(site, "root", "INSERT OR REPLACE INTO settings VALUES ('may_start', ?)", declared)
    bring_back(site, "root")
    site.write("nodes/a/ctl", "tag open=1\n")
    assert (site.wait(first), site.wait(later)) == (status, 0)
    site.write("nodes/a/ctl", "untag open\n")


def test_a_node_that_has_lost_its_last_writes_does_not_start_the_job_again(site):
    """A simulated power cut: the node's state goes back to before the start, in another boot."""
    job, state = Marked(site, on="name=a").open_gate(), site.dir / "a/state"
    earlier = {path: path.read_bytes() for path in state.glob("state.db*")}
    site.write(f"{job.path}/ctl", f"{job.command.replace('exit 7', 'sleep 1d')}\n")
    job.running()
    site.kill("a")
    os.killpg(os.getpgid(job.starts[0][1]), signal.SIGKILL)
    job.await_death()
    for path, content in earlier.items():
        path.write_bytes(content)
    for path in files_of(site, "a", job.id):
        path.unlink()
    (state / "members/era").write_text("another-boot 1234")
    bring_back(site, "root", "a")
    assert site.wait(job.id) == 255
    assert len(job.starts) == 1
