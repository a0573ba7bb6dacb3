from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def run_tool(cluster, tmp_path):
    """Runs a command with our Slurm commands first on the PATH, and returns what it printed."""
    refused = tmp_path / "refused"
    env = {"PYTHONPATH": str(HERE / "loopback"), "REFUSED_ADDRESSES": str(refused)}
    env |= dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(tmp_path))
    script = 'setup=$(uem compat slurm); eval "$setup"; exec "$@"'

    def run(*argv, status=0):
        child = cluster.spawn("bash", "-ec", script, "bash", *map(str, argv), cwd=tmp_path, env=env)
        stdout, stderr = child.communicate()
        assert child.returncode == status, stdout + stderr
        assert not refused.exists(), refused.read_text()
        return stdout + stderr

    return run
