"""Installed outside the checkout, with only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.needs import need, need_program

TOP = Path(__file__).parent.parent
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]

pytestmark = pytest.mark.timeout(600)


def run(*argv, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a commit of it would be."""
    git = need_program("git")
    need((TOP / ".git").exists(), "a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    for name in run(git, "ls-files", "-zco", "--exclude-standard", cwd=TOP).split("\0")[:-1]:
        if os.path.lexists(TOP / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(TOP / name, copy / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "test"]):
        run(git, *words, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def python(needs_package_index, tmp_path_factory):
    """A new environment's. Both ways share it, since the dependencies take longest."""
    home = tmp_path_factory.mktemp("environment")
    probe = [sys.executable, *PIP, "download", "--retries=1", "--no-deps", "-d", home, "setuptools"]
    need(subprocess.run(probe, capture_output=True).returncode == 0, "a package index")
    run(sys.executable, "-m", "venv", "--without-pip", home)
    return home / "bin/python"


def wheel(repository, scratch):
    """By way of a source distribution, which has no symbolic links."""
    run(sys.executable, "-m", "build", "--outdir", scratch, repository)
    return next(scratch.glob("*.whl"))


def git_url(repository, _scratch):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_runs_a_job_on_two_nodes(repository, python, source, tmp_path):
    pip = [sys.executable, *PIP, "--python", python]
    run(*pip, "uninstall", "--yes", "uemfs")
    run(*pip, "install", "--no-compile", source(repository, tmp_path))

    outside = {"cwd": tmp_path, "env": {"PATH": f"{python.parent}:{os.defpath}"}}
    line = "uem up --nodes 2 -- uem run --on num=2 -- uname -n"
    assert run(*line.split(), **outside).split() == [os.uname().nodename] * 2

    [package] = python.parent.parent.glob("lib/*/site-packages/uemfs")
    assert (package / "py.typed").exists()
    assert not {"registry", "policies", "harness", "tests", "benchmarks"} & set(
        os.listdir(package.parent)
    )
    assert modules_in(package) == modules_in(repository / "uemfs")


def modules_in(package):
    return {
        os.path.relpath(os.path.join(directory, name), package)
        for directory, _, names in os.walk(package, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }
