"""What cannot be compared with the tests' Slurm: it has no accounting, and is slow to requeue."""

import os

import pytest

from harness.cluster import SharedCluster, finish
from uemfs.cli.parser import Misuse
from uemfs.cli.slurm.directives import script_options
from uemfs.cli.slurm.job_options import SBATCH, SRUN
from uemfs.model.names import SLURM_PROGRAMS
from uemfs.registry.providers import programs, slurm_programs, srun

SCRIPT = '#!/bin/sh\n#SBATCH --time 5 # minutes\n\n#SBATCH -J "a b"\ntrue\n#SBATCH -N 2\n'


@pytest.fixture(scope="module")
def site():
    with SharedCluster("name=a cpus=4", "name=b cpus=4 gpus=2 partition=gpu", mount=False) as it:
        it.path_line = it.uem("compat", "slurm").stdout
        yield it


@pytest.fixture
def sh(site, tmp_path):
    def run(script, with_commands=True):
        ended = "ended() { uem wait root.$1 2> /dev/null || :; }\n"
        script = site.path_line * with_commands + ended + script
        return finish(site.spawn("bash", "-ec", script, cwd=tmp_path))

    return run


@pytest.mark.parametrize("text", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n")])
def test_a_script_is_read_alike_however_it_was_saved(text):
    assert script_options(text.encode(), "s", warns=False) == {"time": "5", "job-name": "a b"}


@pytest.mark.parametrize(
    "table, word", [(SBATCH, "--licenses=x"), (SBATCH, "--container=x"), (SRUN, "--multi-prog")]
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(table, word):
    with pytest.raises(Misuse, match=f"{word.partition('=')[0]} is not supported"):
        table.parse([word])


def test_providers_never_find_our_commands(monkeypatch):
    monkeypatch.setenv("PATH", f"/home/x/{SLURM_PROGRAMS}{os.pathsep}/usr/bin")
    monkeypatch.setenv("BASH_FUNC_srun%%", '() { python -m uemfs.cli.slurm srun "$@"; }')
    for variables in programs.environment(), slurm_programs.environment():
        assert variables["PATH"] == "/usr/bin" and "BASH_FUNC_srun%%" not in variables


def test_a_job_of_our_sbatch_is_not_taken_for_an_allocation_of_slurm(monkeypatch):
    for key, value in {"ID": "12", "NODELIST": "a", "CPUS_PER_NODE": "2"}.items():
        monkeypatch.setenv(f"SLURM_JOB_{key}", value)
    monkeypatch.setenv("UEM_SLURM_JOB", "root.12")
    assert srun.surrounding() == {}
    monkeypatch.setenv("SLURM_JOB_ID", "13")
    assert srun.surrounding()["job"] == "13"


def test_an_idle_option_is_noted_once(sh):
    done = sh("for _ in 1 2; do sbatch -o /dev/null --mail-type=END --wrap true; done")
    assert done.stderr == "sbatch: --mail-type has no effect here (said only once)\n"


def test_sacct_shows_elements_and_released_jobs(sh):
    done = sh("""
        a=$(sbatch --parsable -a 0-2 -J sweep -t 2 --wrap 'exit $SLURM_ARRAY_TASK_ID'); ended $a
        uem write proc/root.${a}_2/ctl release
        sacct -X -n -P -j $a -o JobID,JobName,State,ExitCode,Timelimit | sed "s/^$a/A/"
        sacct -j ${a}_1 --format=state%-7,exit,jobname%4
        sacct -X -P -j ${a}_1 -o ALL | grep -o '|WorkDir|'
    """)
    assert done.stdout.splitlines() == [
        "A_0|sweep|COMPLETED|0:0|00:02:00",
        "A_1|sweep|FAILED|1:0|00:02:00",
        "A_2|sweep|FAILED|2:0|00:02:00",
        "State   ExitCode Job+ ",
        "------- -------- ---- ",
        "FAILED       1:0 swe+ ",
        "FAILED       1:0 bat+ ",
        "|WorkDir|",
    ]


def test_a_job_can_requeue_itself_when_it_is_warned(sh, tmp_path):
    (tmp_path / "s").write_text(
        "#!/bin/bash\n#SBATCH -t 60 --signal=B:USR1@3000 --open-mode=append -o out\n"
        'echo "run ${SLURM_RESTART_COUNT:-0}"; test "$SLURM_RESTART_COUNT" && exit\n'
        "trap 'scontrol requeue $SLURM_JOB_ID; wait' USR1\n"
        "sleep 600 & scontrol update JobId=$SLURM_JOB_ID TimeLimit=50; wait\n"
    )
    assert sh("ended $(sbatch --parsable s); grep run out").stdout == "run 0\nrun 1\n"


def test_tasks_spread_over_nodes_and_share_out_the_gpus(sh):
    done = sh("""
        srun -n 6 printenv SLURMD_NODENAME | sort | xargs
        srun -p gpu -n 2 --gpus-per-task 1 printenv CUDA_VISIBLE_DEVICES | sort | xargs
        sbatch -p other --wrap true 2>&1 || :
    """)
    assert done.stdout.splitlines() == [
        "a a a b b b",
        "0 1",
        "sbatch: error: invalid partition specified: other; there are gpu",
    ]


@pytest.mark.parametrize("option, seen", [("", "0 1"), ("--gpu-bind=none", "0,1 0,1")])
def test_a_step_has_the_jobs_gpus_per_task(sh, option, seen):
    step = "srun printenv CUDA_VISIBLE_DEVICES | sort | xargs"
    done = sh(f"sbatch -QW -p gpu -n 2 --gpus-per-task 1 {option} -o out --wrap '{step}'; cat out")
    assert done.stdout == f"{seen}\n"


def test_pbs_directives_and_absurd_counts_are_refused(sh, tmp_path):
    (tmp_path / "s").write_text("#!/bin/sh\n#PBS -l nodes=2\ntrue\n")
    done = sh("sbatch s || sbatch -N 999999999 --wrap true || sbatch -Q --ignore-pbs s")
    first, second = done.stderr.splitlines()
    assert "line 2 of s: #PBS is not supported" in first and "Node count" in second


def test_uem_batch_runs_a_script_for_sbatch(sh, tmp_path):
    text = "#!/bin/bash\n#SBATCH -N 1 -t 5 -J old -o %x.out\nsrun printenv SLURM_PROCID | sort\n"
    (tmp_path / "s").write_text(text.replace("\n", "\r\n"))
    line = "j=$(uem batch --on num=2 --name new s); uem wait $j; uem cat proc/$j/info | grep ^time="
    assert sh(f"{line}; cat new.out", with_commands=False).stdout == "time=300\n0\n1\n"
