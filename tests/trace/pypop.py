"""NAG-PyPOP, an independent reader of Paraver traces, installed apart from the project.

Its declared dependencies would bring Jupyter and Selenium, which its parser does without.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_PACKAGES = ["pandas<4", "tables<4", "tqdm", "setuptools<80"], ["--no-deps", "NAG-PyPOP==0.3.5"]
_READ = """
import sys, numpy
numpy.int, numpy.float = int, float  # names that NumPy has dropped
from pypop.prv import PRV
states = PRV(sys.argv[1]).state.reset_index()
print((states.endtime - states.time).groupby(states.state).sum().to_json())
"""


def state_seconds(path):
    """The time in each state, by its number. The first call on a machine needs a package index."""
    environment = os.environ | {"PYTHONPATH": str(_installed())}
    done = subprocess.run(
        [sys.executable, "-Sc", _READ, path], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return {int(state): ns / 1e9 for state, ns in json.loads(done.stdout).items()}


def _installed():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    target = cache / "uemfs-pypop" / sys.implementation.cache_tag
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
            for packages in _PACKAGES:
                subprocess.run([*pip, "--target", f"{scratch}/new", *packages], check=True)
            os.rename(f"{scratch}/new", target)
    return target
