"""`mem_peak`, `mem=auto`, and more memory for a retry."""

import csv
import re
import secrets
import sys

import pytest

from harness.needs import need

MIB = 1 << 20


@pytest.fixture(autouse=True)
def _memory_cgroups(cluster):
    need("mem" not in cluster.info("nodes/a").get("unenforced", ""), "memory cgroups")


def holding(size):
    return sys.executable, "-Sc", f"data = b'x' * ({size} << 20)"


def ended(cluster, *words, status=0, command="submit", **options):
    job = cluster.uem(command, *words, **options).stdout.strip()
    assert cluster.wait(job) == status, cluster.info(f"proc/{job}")["reason"]
    return cluster.info(f"proc/{job}")


def test_the_peak_is_of_all_processes_and_shows_against_the_request(cluster, tmp_path):
    # Neither ends before both have their memory.
    stage = f"{sys.executable} -Sc 'import sys; x = b\"x\" * (60 << 20); STEP'"
    first = stage.replace("STEP", 'print(1, flush=True); open("gate").read()')
    second = stage.replace("STEP", 'input(); open("gate", "w").close()')
    script = f"mkfifo gate; head -c 150M /dev/zero > cached; {first} | {second}"
    info = ended(cluster, "--on", "mem=512M/time=1h", "sh", "-c", script, cwd=tmp_path)
    assert 60 * MIB < int(info["max_rss"]) < 90 * MIB
    assert 120 * MIB < int(info["mem_peak"]) < 200 * MIB
    said = cluster.uem("status", info["id"])
    assert said.stdout == "done exit=0\n"
    assert re.fullmatch(r"used \S+ of 1 CPU, 1\S+M of 512M memory, \S+ of 1:00:00\n", said.stderr)
    rows = csv.DictReader(cluster.uem("report", "-o-", "--format=csv").stdout.splitlines())
    (row,) = (it for it in rows if it["job"] == info["id"])
    assert float(row["mem_use"]) == pytest.approx(int(info["mem_peak"]) / (512 * MIB), abs=1e-3)


def test_a_job_does_not_inherit_the_peak_of_the_one_before(cluster):
    assert int(ended(cluster, "--on=name=a", *holding(150))["mem_peak"]) > 150 * MIB
    assert int(ended(cluster, "--on=name=a", *holding(30))["mem_peak"]) < 80 * MIB


def test_a_script_counts_its_jobs_and_each_task_has_its_own(cluster):
    program = f"{sys.executable} -Sc \"x = b'x' * (80 << 20)\""
    info = ended(cluster, command="batch", input=f"uem run {program}")
    assert int(info["mem_peak"]) > 80 * MIB and float(info["inner_cpu_seconds"]) > 0
    job = cluster.start()
    cluster.write(f"proc/{job}/tasks", f"{program}\ntrue\n")
    assert cluster.wait(job) == 0
    large, small = (cluster.info(f"proc/{job}/task/{index}") for index in (0, 1))
    assert int(small["mem_peak"]) < 40 * MIB < 80 * MIB < int(large["mem_peak"])
    assert float(large["cpu_seconds"]) > float(small["cpu_seconds"])


def test_a_retry_gets_twice_the_memory_up_to_the_largest_node(cluster):
    info = ended(cluster, "--on=mem=32M", "--retry=5", *holding(90))
    assert (info["attempt"], int(info["mem"])) == ("3", 128 * MIB)
    other = ended(cluster, "--on=mem=32M", "--retry=1", "false", status=1)
    assert int(other["mem"]) == 32 * MIB
    outer = cluster.start(on="mem=48M")  # an allocation stands in for a small node
    inner = ended(cluster, f"--on=in={outer}/mem=32M", "--retry=2", *holding(90), status=137)
    assert (inner["attempt"], int(inner["mem"])) == ("3", 48 * MIB)


def test_a_script_is_retried_with_more_when_a_job_inside_it_runs_out(cluster):
    script = f"uem run {sys.executable} -Sc \"x = b'x' * (80 << 20)\""
    info = ended(cluster, "--on=mem=80M", "--retry=1", command="batch", input=script)
    assert (info["attempt"], int(info["mem"])) == ("2", 160 * MIB)


def test_auto_asks_for_what_jobs_of_that_name_needed(cluster):
    name = secrets.token_hex(4)
    words = "--on=mem=auto", f"--name={name}"
    assert ended(cluster, *words, *holding(70))["mem"] == "0"
    assert int(ended(cluster, *words, *holding(150), status=137)["mem"]) == 128 * MIB
    shown = cluster.uem("run", *words, "sh", "-c", "uem cat proc/$UEM_JOB/info").stdout
    assert f"\nmem={256 * MIB}\n" in shown
    assert ended(cluster, "--on=mem=auto", f"--name=not{name}", "true")["mem"] == "0"
    with pytest.raises(OSError, match="write mem=auto:NAME"):
        cluster.start(on="mem=auto")
