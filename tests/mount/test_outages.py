"""The mount's server is killed, and started again."""

import errno
import os

import pytest

from harness.waiting import eventually
from tests.mount.mounting import output


def await_node(mount):
    eventually(lambda: "state=up\n" in (mount / "nodes/a/info").read_text())


@pytest.mark.parametrize("victim", ["root", "a"])
def test_readers_and_held_jobs_outlast_a_restart(site, mount, victim):
    with open(mount / "cloud/name=a/clone", "r+") as clone:
        job = clone.readline().strip()
        print("exec cat", file=clone, flush=True)
        waiter = mount.spawn(f"cat {job}/wait")
        reader = mount.spawn(f"cat {job}/stdout")
        with (
            open(mount / job / "stdout", "rb", 0) as idle,
            open(mount / job / "stdin", "w") as feed,
        ):
            print("before", file=feed, flush=True)
            assert reader.stdout.readline() == "before\n"
            assert idle.read(3) == b"bef"
            eventually(lambda: f"{job}/wait" in (mount / "blocked").read_text())
            site.restart(victim)
            await_node(mount)
            print("after", file=feed)
            feed.close()
            assert idle.read() == b"ore\nafter\n"
        assert output(reader) == "after\n"
        assert output(waiter) == "0\n"
    assert not (mount / "proc" / job).exists()  # so it was held again


def test_a_long_outage_fails_calls_but_not_readers(site, mount):
    job = mount.sh(
        "id=$(cat clone); echo exec cat > $id/ctl; echo a >> $id/stdin; echo $id"
    ).strip()
    patient, impatient = (mount.spawn(f"exec cat {job}/stdout") for _ in range(2))
    assert patient.stdout.readline() == impatient.stdout.readline() == "a\n"
    site.kill("root")
    for _ in range(2):
        with pytest.raises(OSError, match=os.strerror(errno.EHOSTDOWN)):
            (mount / "nodes/a/info").read_text()
    impatient.terminate()
    output(impatient, -15)
    site.restart("root")
    await_node(mount)
    mount.sh(f"echo b > {job}/stdin")
    assert output(patient) == "b\n"
