"""`app=` in a live cluster."""

import pytest

from harness.waiting import eventually


def run(cluster, command, on):
    """Where it ran, once the registry has heard that it ended."""
    job = cluster.start(command, on=on)
    assert cluster.wait(job) == 0
    eventually(lambda: f'"{job}"' in cluster.read("history"))
    return cluster.info(f"proc/{job}")


def test_match_follows_the_admins_rules_and_why_shows_the_distances(mixed):
    lines = mixed.read("cloud/app=solver/policy=match/why").splitlines()
    assert "solver: cpus=1.00 syscalls=0.00 kernel=0.00 noise=0.00" in lines
    distances = {line.split(":")[0]: line.split()[2] for line in lines if "distance" in line}
    assert (distances["m1"], distances["m2"], distances["l1"]) == ("0.00,", "0.33,", "1.69,")
    assert lines[-2] == "match: nearest to solver, within 0.00: m1"
    info = run(mixed, "exec true", "app=solver/policy=match")
    assert info["nodes"] == "m1" and info["os_config"].startswith("os=mos launcher=yod lwkcpus=12")
    assert run(mixed, "exec true", "app=server/policy=match")["nodes"] in ("l1", "l2", "t")


def test_match_takes_a_vector_from_earlier_runs(mixed):
    why = "cloud/app=napper/policy=match/why"
    assert "an unknown program" in mixed.read(why)
    assert run(mixed, "exec sleep 0.3", "app=napper/policy=match")["nodes"] in ("l1", "l2", "t")
    assert "napper: cpus=0.00 syscalls=0.00 kernel=0.0" in mixed.read(why)


def test_learn_settles_and_remembers_through_a_restart(mixed):
    """The program fails on one system, so that the test does not depend on timing."""
    on = "app=picky/policy=learn/name=l1,l2"
    nodes = []
    for _ in range(6):
        job = mixed.start('sh test -n "$WRAPPED"', on=on, via="l1")
        mixed.wait(job)
        eventually(lambda job=job: f'"{job}"' in mixed.read("history"))
        nodes.append(mixed.info(f"proc/{job}")["nodes"])
    assert sorted(nodes[:4]) == ["l1", "l1", "l2", "l2"] and nodes[4:] == ["l2", "l2"]
    before = mixed.read(f"cloud/{on}/why")
    assert "os=linux thp=madvise: fails, by the last 2 of 2 runs" in before
    mixed.restart("root")
    eventually(lambda: mixed.read(f"cloud/{on}/why"), before.__eq__)


def test_a_sensitive_job_joins_a_noisy_one_only_when_it_must(mixed):
    pair = "name=l1,l2/cpus=2"
    noisy = mixed.start("exec cat", on=f"app=server/{pair}")
    jobs = [mixed.start("exec cat", on=f"app=solver/{pair}") for _ in range(3)]
    shunned = mixed.info(f"proc/{noisy}")["nodes"]
    infos = [mixed.info(f"proc/{job}") for job in jobs]
    assert [info["nodes"] == shunned for info in infos] == [False, False, True]
    assert infos[0]["placement"].endswith("kept apart from server")


def test_a_bad_name_of_an_application_is_refused(mixed):
    with pytest.raises(OSError, match="an application's name"):
        mixed.start(on="app=a,b")
