"""The cases of cases.sh, under a real Slurm and under our commands."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.cluster import Cluster
from harness.slurm import PrivateSlurm

_PARTS = re.split(r"^### (.*)\n", Path(__file__).with_name("cases.sh").read_text(), flags=re.M)
CASES = dict(zip(_PARTS[1::2], _PARTS[2::2], strict=True))
CPUS = 24
LIMIT_S = 200
# The real srun says this if the step before has yet to be cleared away.
STEP_WAITS = re.compile(r"^srun: .*([Ss]tep creation .*disabled|Step created).*\n", re.M)

MASK = "mask() { sed -E 's/(^|job |allocation )[0-9]+/\\1ID/'; }\n"
REAL = "ended() { while squeue -h -j $1 | grep -q .; do sleep 0.3; done; }\n"
OURS = "ended() { uem wait root.$1 2> /dev/null; }\n"  # polling would start many Pythons

pytestmark = pytest.mark.timeout(3 * LIMIT_S)


def outcome(script, directory, environment=None):
    """What it printed, and the files that it left."""
    directory.mkdir(parents=True)
    done = subprocess.run(
        ["timeout", str(LIMIT_S), "bash", "-c", MASK + script],
        cwd=directory,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode != 124 and "Traceback" not in done.stderr, done
    files = (it for it in directory.rglob("*") if it.is_file())
    texts = {str(it.relative_to(directory)): STEP_WAITS.sub("", it.read_text()) for it in files}
    return done.stdout, texts


@pytest.fixture(scope="module")
def outcomes(needs_slurm, tmp_path_factory):
    base = tmp_path_factory.mktemp("cases")
    features, settings = (
        {"n1": "fast", "n2": "slow"},
        {"MinJobAge": "600", "EnforcePartLimits": "ALL"},
    )
    nodes = (f"name={name} cpus={CPUS} features={it}" for name, it in features.items())
    with Cluster(*nodes, mount=False) as cluster, ThreadPoolExecutor(4) as pool:
        path = cluster.uem("compat", "slurm").stdout
        ours = [
            pool.submit(outcome, path + OURS + it, base / f"ours/{n}", cluster.environment)
            for n, it in enumerate(CASES.values())
        ]
        with (
            PrivateSlurm(2, CPUS, features=features, settings=settings) as slurm,
            slurm.inside(),
            ThreadPoolExecutor(len(CASES)) as many,  # these mostly wait
        ):
            real = [
                many.submit(outcome, REAL + it, base / f"real/{n}")
                for n, it in enumerate(CASES.values())
            ]
    return dict(zip(CASES, zip(ours, real, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_under_slurm(outcomes, case):
    ours, real = (it.result() for it in outcomes[case])
    assert real[0] or any(real[1].values())
    assert ours == real
