"""Snakemake on the example profile. The manual's test runs the example workflow."""

import signal
from pathlib import Path

from harness.cluster import finish
from harness.waiting import eventually

PROFILE = Path(__file__).parents[2] / "examples/snakemake/profile"


def snakemake(cluster, tmp_path, rules, *options):
    directory = tmp_path / "my workflow"
    directory.mkdir()
    (directory / "Snakefile").write_text(rules)
    argv = "snakemake", "--profile", PROFILE, *options
    return cluster.spawn(*argv, cwd=directory, env={"XDG_CACHE_HOME": str(tmp_path)}), directory


def jobs_named(cluster, name):
    with cluster.connect() as api:
        return api.jobs(f"name={name}")


def test_resources_become_terms_and_a_failing_rule_is_reported(cluster, tmp_path):
    rules = """
rule all:
    input: "good", "never"
rule placed:
    output: "good"
    threads: 3
    resources: mem="512MB", runtime="2h", terms="lwkcpus=8/name~^(c|d)"
    shell: "echo $UEM_NODE {threads} > {output}"
rule broken:
    output: "bad"
    shell: "echo no such sample >&2; exit 3"
rule unreached:
    input: "bad"
    output: "never"
    shell: "touch {output}"
"""
    child, directory = snakemake(cluster, tmp_path, rules, "--keep-going")
    report = finish(child, status=1).stderr
    assert (directory / "good").read_text() == "c 3\n"
    (placed,), (broken,) = jobs_named(cluster, "placed"), jobs_named(cluster, "broken")
    assert (placed["cpus"], placed["mem"], placed["time"]) == ("3", str(512 << 20), "7200")
    assert "Error in rule broken" in report
    assert f"{broken['id']} failed exit=1" in report
    assert "no such sample" in cluster.uem("logs", "--stderr", broken["id"]).stdout
    assert not jobs_named(cluster, "unreached")


def test_an_interrupt_cancels_what_runs_and_what_waits(cluster, tmp_path):
    rules = """
rule all:
    input: "1.out", "2.out"
rule endless:
    output: "{n}.out"
    threads: 4
    resources: terms="name=d"
    shell: "touch begun; sleep 600"
"""
    # Snakemake cancels no job whose status it is just asking for.
    child, directory = snakemake(cluster, tmp_path, rules, "--seconds-between-status-checks=600")

    def states():
        return sorted(job["state"] for job in jobs_named(cluster, "endless"))

    eventually((directory / "begun").exists, timeout_s=60)
    eventually(states, lambda seen: seen == ["queued", "running"])
    child.send_signal(signal.SIGINT)
    eventually(states, lambda seen: seen == ["killed", "killed"])
    child.kill()  # it would sleep until its next check
    finish(child, status=None)


def test_a_verdict_is_one_of_three_words(cluster, tmp_path):
    def verdict(job, *options):
        return cluster.uem("status", "--verdict", job, *options).stdout

    job = cluster.start("exec true")
    cluster.wait(job)
    assert verdict(job) == "success\n"
    assert verdict(job, "--addr", tmp_path / "restarting") == "running\n"
    cluster.write(f"proc/{job}/ctl", "release\n")
    assert verdict(job) == "failed\n"
    assert verdict(cluster.start("exec true", on="gpus=9", directory="queue")) == "running\n"
    assert "not a job id" in cluster.uem("status", "--verdict", "12", status=1).stderr
