"""`make test-pythons`. The name keeps these out of `make test`, since each makes an install."""

import configparser
import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.needs import need, need_root
from tests.pythons import old_kernel, session

pytestmark = [
    pytest.mark.timeout(1200),
    pytest.mark.usefixtures("needs_qemu", "needs_package_index"),
]


def run(*argv, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip_install(python, *words):
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run(*pip, "install", "--no-compile", *words)


def from_conda_forge(home, *packages):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    need(conda, "micromamba, mamba or conda")
    run(conda, "create", "-qy", "-p", home, "--override-channels", "-c", "conda-forge", *packages)
    return home / "bin/python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a copy, since a build leaves files behind that the next would take for current."""
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(session.TOP / "uemfs", copy / "uemfs", ignore=lambda *_: ["__pycache__"])
    for name in "setup.cfg", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(session.TOP / name, copy)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", copy, copy)
    return next(copy.glob("*.whl"))


def test_newest_conda_forge_python(wheel, tmp_path):
    python = from_conda_forge(tmp_path / "conda", "python", "pip")
    pip_install(python, wheel)
    print(run(python, "-VV"))
    session.check([python.with_name("uem")], python, {})


def test_user_install(wheel, tmp_path):
    python, variables = sys._base_executable, {"PYTHONUSERBASE": str(tmp_path)}
    options = "--user", "--ignore-installed", "--break-system-packages"
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", python]  # it may have none itself
    run(*pip, "install", "--no-compile", *options, wheel, env=os.environ | variables)
    session.check([tmp_path / "bin/uem"], python, variables)


def test_lowest_versions(wheel, tmp_path):
    """Beside RHEL 8's OpenSSL and bash, and on a stand-in for its kernel."""
    need_root()  # or the filter would keep fusermount3 from its rights
    settings = configparser.ConfigParser()
    settings.read(session.TOP / "setup.cfg")
    version = settings["options"]["python_requires"].removeprefix(">=")
    packages = f"python={version}.0", "pip", "openssl=1.1.1", "bash=4.4"
    python = from_conda_forge(tmp_path / "conda", *packages)
    required = settings["options"]["install_requires"].split()
    lowest = [re.fullmatch(r"([\w-]+)>=([\d.]+)(,<.*)?", it).expand(r"\1==\2") for it in required]
    pip_install(python, "--only-binary=:all:", wheel, *lowest)
    uem = [sys.executable, old_kernel.__file__, python.with_name("uem")]
    session.check(uem, python, {"PATH": f"{python.parent}:{os.defpath}"})
