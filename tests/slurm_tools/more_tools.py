"""`make test-tools`. The name keeps these out of `make test`, since they are slow or heavy."""

import sys
from pathlib import Path

import pytest

WORKFLOWS = Path(__file__).parent / "workflows"

pytestmark = pytest.mark.timeout(300)


def test_parsl_runs_apps_on_a_block_of_two_nodes(run_tool, cluster):
    run_tool(sys.executable, WORKFLOWS / "with_parsl.py")
    with cluster.connect() as api:
        (block,) = api.jobs("name~^parsl")
        api.job(block["id"]).wait(60)


def test_psij_follows_jobs_to_each_kind_of_end(run_tool):
    run_tool(sys.executable, WORKFLOWS / "with_psij.py")


def test_snakemakes_plugin_runs_rules_and_reports_a_failure(run_tool, tmp_path):
    options = "--jobs=4", "--keep-going", "--slurm-init-seconds-before-status-checks=1"
    snakefile = WORKFLOWS / "Snakefile"
    report = run_tool("snakemake", "--executor=slurm", "-s", snakefile, *options, status=1)
    assert (tmp_path / "total").exists(), report
    assert (tmp_path / "total").read_text() == "1 2\n2 2\n"
    assert "Error in rule broken" in report and "SLURM status is: 'FAILED'" in report


def test_submitit_checkpoints_before_its_time_limit(run_tool):
    run_tool(sys.executable, WORKFLOWS / "with_submitit.py", "timeout")
